#include "ep/runner.h"

#include "ep/steps/steps.h"

namespace pagewell::ep {
namespace {

struct Grid {
  Offset blocks;  // That would have work.
  int threads;
};

Grid grid_for(Step step, const Call& call) {
  const auto for_warps = [](Offset warps) {
    return Grid{(warps * 32 + block_threads - 1) / block_threads, block_threads};
  };
  switch (step) {
    case Step::signal:
    case Step::wait:
      return {1, most_peers};
    case Step::tally:
    case Step::plan:
      return {1, 512};
    case Step::count:
      return {Offset{call.nodes} * tiles_of(call), block_threads};
    case Step::quantise:
      return for_warps(Offset{call.tokens} * covering(row_bytes_of(call), 2 * scale_channels));
    case Step::total:
      return for_warps(Offset{call.tokens} * parts_of(call));
    case Step::send:
    case Step::reduce:
      return for_warps(Offset{call.nodes} * call.tokens * parts_of(call));
    case Step::receive:
    case Step::push:
      break;
  }
  // Only the device knows how much has arrived. One token may still need a block for each expert's padding.
  return for_warps(Offset{sources_of(call)} * std::max(call.chunk, call.shape.alignment) * parts_of(call));
}

}  // namespace

Program program_for(int topk, int row_bytes) {
  Program program{"ep/steps/steps.h", {{"PAGEWELL_TOPK", topk}, {"PAGEWELL_ROW_BYTES", row_bytes}}};
  if (const char* tune = std::getenv("EP_TUNE")) program.constants["TUNE"] = std::atoi(tune);
  return program;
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

void Runner::run(Step step, const Call& call, const Queue& queue) {
  if (!launcher_) {
#define PAGEWELL_RUN(name) \
  if (step == Step::name) name(call);
    PAGEWELL_EP_STEPS(PAGEWELL_RUN)
#undef PAGEWELL_RUN
    return;
  }
  const Kernel kernel = kernels_for(call.shape)[raw(step)];
  const Grid grid = grid_for(step, call);
  const int sms = queue.sms > 0 ? std::min(queue.sms, multiprocessors_) : multiprocessors_;
  if (queue.epilogue != Event{} && (step == Step::receive || step == Step::reduce)) {
    launcher_->wait(queue.stream, queue.epilogue);
  }
  if (grid.blocks == 0) return;
  launcher_->launch(kernel, static_cast<int>(std::min<Offset>(grid.blocks, sms)), grid.threads, queue.stream, &call);
}

void Runner::write(Range to, const void* from, Stream stream) {
  if (launcher_) {
    launcher_->write(to, from, stream);
  } else {
    std::memcpy(to_pointer(to.start), from, raw(to.size));
  }
}

}  // namespace pagewell::ep
