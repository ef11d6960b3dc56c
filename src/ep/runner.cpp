#include "ep/runner.h"

#include "ep/steps/steps.h"

namespace pagewell::ep {
namespace {

struct Grid {
  int blocks;
  int threads;
};

int knob(const char* name, int fallback) { return std::getenv(name) ? std::atoi(std::getenv(name)) : fallback; }

/// Finding a row's place takes several dependent loads, so a warp takes as much of it as still spreads the work evenly.
int part_bytes_for(const Call& call, int sms) {
  constexpr Offset batch = 2048;  // Four 16-byte loads a thread.
  constexpr Offset parts_a_warp = 4;
  const Offset share =
      Offset{call.nodes} * call.tokens * row_bytes_of(call) / (parts_a_warp * sms * block_threads / 32);
  const int wanted =
      static_cast<int>(std::clamp(share / batch * batch, batch, std::max<Offset>(row_bytes_of(call), batch)));
  return knob("EP_PART", wanted);
}

/// How many warps would have work.
Offset warps_for(Step step, const Call& call) {
  if (step == Step::quantise) return Offset{call.tokens} * covering(row_bytes_of(call), 2 * scale_channels);
  if (step == Step::total) return Offset{call.tokens} * parts_of(call);
  if (step == Step::send || step == Step::reduce) return Offset{call.nodes} * call.tokens * parts_of(call);
  // Only the device knows how much has arrived. One token may still need much padding.
  return Offset{sources_of(call)} * std::max(call.chunk, call.shape.alignment) * parts_of(call);
}

Grid grid_for(Step step, const Call& call, int sms, bool limited) {
  if (step == Step::signal || step == Step::wait) return {1, most_peers};
  if (step == Step::tally || step == Step::plan) return {1, 512};
  if (step == Step::count) return {std::min(call.nodes * tiles_of(call), sms), block_threads};
  const int threads = limited ? block_threads : knob("EP_THREADS", block_threads);
  int most = limited ? sms : sms * knob("EP_WAVES", 1);
  if (!limited && step == Step::receive && call.direct != 0) most = knob("EP_RECV", sms) * (block_threads / threads);
  const Offset blocks = (warps_for(step, call) * 32 + threads - 1) / threads;
  return {static_cast<int>(std::min<Offset>(blocks, most)), threads};
}

}  // namespace

Program program_for(int topk, int row_bytes) {
  return {"ep/steps/steps.h", {{"PAGEWELL_TOPK", topk}, {"PAGEWELL_ROW_BYTES", row_bytes}}};
}

Runner::Runner(Device device, Toolchain toolchain) : toolchain_{std::move(toolchain)} {
  if (device.kind == DeviceKind::host) {
    report_ = std::make_shared<Report>();
    return;
  }
  if (device.kind != DeviceKind::cuda) throw Error{Code::unavailable, "pagewell.ep needs an NVIDIA GPU or the CPU."};
  launcher_ = open_cuda_launcher(device.index);
  multiprocessors_ = launcher_->multiprocessors();
  report_ = std::static_pointer_cast<Report>(launcher_->allocate_host(Bytes{sizeof(Report)}));
  *report_ = {};
}

const Runner::Kernels& Runner::kernels_for(const Shape& shape) {
  if (shape.verb == Verb::barrier && !kernels_.empty()) return kernels_.begin()->second;  // Any will do.
  const std::pair key{shape.topk, shape.row_bytes};
  if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  const Program program = program_for(std::max(shape.topk, 1), std::max(shape.row_bytes, 16));
  Kernels kernels{};
#define PAGEWELL_FIND(step) kernels[raw(Step::step)] = launcher_->find(toolchain_, program, "pagewell_ep_" #step);
  PAGEWELL_EP_STEPS(PAGEWELL_FIND)
#undef PAGEWELL_FIND
  return kernels_[key] = kernels;
}

void Runner::run(Step step, Call call, const Queue& queue) {
  if (!launcher_) {
    call.part_bytes = call.shape.row_bytes;
#define PAGEWELL_RUN(name) \
  if (step == Step::name) name(call);
    PAGEWELL_EP_STEPS(PAGEWELL_RUN)
#undef PAGEWELL_RUN
    return;
  }
  const Kernel kernel = kernels_for(call.shape)[raw(step)];
  const int sms = queue.sms > 0 ? std::min(queue.sms, multiprocessors_) : multiprocessors_;
  call.part_bytes = part_bytes_for(call, sms);
  const Grid grid = grid_for(step, call, sms, sms < multiprocessors_);
  if (queue.epilogue != Event{} && (step == Step::receive || step == Step::reduce)) {
    launcher_->wait(queue.stream, queue.epilogue);
  }
  if (grid.blocks > 0) launcher_->launch(kernel, grid.blocks, grid.threads, queue.stream, &call);
}

void Runner::write(Range to, const void* from, Stream stream) {
  if (launcher_) {
    launcher_->write(to, from, stream);
  } else {
    std::memcpy(to_pointer(to.start), from, raw(to.size));
  }
}

}  // namespace pagewell::ep
