#include "ep/runner.h"

#include "ep/steps/extras.h"
#include "ep/steps/logfmt.h"
#include "ep/steps/steps.h"

namespace pagewell::ep {
namespace {

struct Grid {
  int blocks;
  int threads;
};

// The sizes here were tuned on an H200.

/// Finding a row's place takes several dependent loads. Sums hide that worst, so there a warp takes as much of a row as
/// still spreads the work evenly. A row's parts are about equal.
int part_bytes_for(Step step, const Call& call, int sms, bool limited) {
  constexpr int sweep = 512;  // What a warp loads at once.
  // Of the tokens' bytes, for each warp that the SMs can hold.
  const Offset share = Offset{call.nodes} * call.tokens * row_bytes_of(call) / (Offset{sms} * block_threads / 32);
  Offset most = std::max<Offset>(4096, share / 8);
  if (step == Step::send) most = limited ? 4096 : 1024;
  if (step == Step::reduce && share < 1024) most = 2048;
  if (step == Step::receive && share < 1024) most = 7168;
  const int row_bytes = std::max(row_bytes_of(call), 1);  // A barrier has no rows.
  const int parts = covering(row_bytes, static_cast<int>(std::min<Offset>(most, row_bytes)));
  return covering(covering(row_bytes, parts), sweep) * sweep;
}

/// About how many warps have work.
Offset warps_for(Step step, const Call& call, int sms) {
  if (step == Step::quantise) return Offset{call.tokens} * covering(row_bytes_of(call), 2 * scale_channels);
  if (step == Step::total) return Offset{call.tokens} * parts_of(call);
  if (step == Step::send || step == Step::reduce) return Offset{call.nodes} * call.tokens * parts_of(call);

  Offset warps = Offset{call.rows} * parts_of(call);
  if (step == Step::receive) {
    constexpr int cells_a_warp = 64;  // Of records.
    if (call.direct != 0) warps = 0;
    warps += Offset{call.rows} * topk_of(call) / cells_a_warp;
    if (call.shape.scales != 0) warps += call.rows / 2;
  }
  if (call.zero_padding != 0) warps += Offset{local_experts(call)} * call.shape.alignment;
  // `rows` may be a bound far above what arrived.
  return std::min(warps + 1, Offset{sms} * 128);
}

/// With the whole device, small blocks that do one thing each are fastest. A limit takes one full block an SM.
Grid grid_for(Step step, const Call& call, int sms, bool limited) {
  if (step == Step::admit || step == Step::signal || step == Step::wait || step == Step::conclude) {
    return {1, most_peers};
  }
  if (step == Step::plan) return {1, 512};
  if (step == Step::count) return {std::clamp(call.nodes * tiles_of(call), 1, sms), block_threads};
  const int threads = limited ? block_threads : 128;
  const Offset blocks = (warps_for(step, call, sms) * 32 + threads - 1) / threads;
  return {static_cast<int>(std::min<Offset>(blocks, limited ? sms : 1 << 20)), threads};
}

bool is_logfmt(const Call& call) { return call.shape.verb == Verb::logfmt_combine; }

void run_on_host(Step step, Call call) {
  call.part_bytes = call.shape.row_bytes;
#define PAGEWELL_RUN(name) \
  if (is_logfmt(call) && step == Step::name) return logfmt_##name(call);
  PAGEWELL_EP_LOGFMT_STEPS(PAGEWELL_RUN)
#undef PAGEWELL_RUN
#define PAGEWELL_RUN(name) \
  if (step == Step::name) name(call);
  PAGEWELL_EP_STEPS(PAGEWELL_RUN)
#undef PAGEWELL_RUN
}

}  // namespace

Step step_of(Closing closing) {
  if (closing == Closing::signal) return Step::signal;
  if (closing == Closing::conclude) return Step::conclude;
  return closing == Closing::plan ? Step::plan : Step::wait;
}

Program program_for(int topk, int row_bytes, bool masks_late) {
  return {"ep/steps/steps.h",
          {{"PAGEWELL_TOPK", topk}, {"PAGEWELL_ROW_BYTES", row_bytes}, {"PAGEWELL_MASKS_LATE", masks_late ? 1 : 0}}};
}

Program logfmt_program_for(int topk, int row_bytes, bool masks_late) {
  return {"ep/steps/logfmt.h", program_for(topk, row_bytes, masks_late).constants};
}

// The headers that they share need the constants, and these steps use none.
Program extras_program() { return {"ep/steps/extras.h", program_for(1, 16, false).constants}; }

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

const Runner::Kernels& Runner::kernels_for(const Call& call) {
  const Shape& shape = call.shape;
  if (shape.verb == Verb::barrier && !kernels_.empty()) return kernels_.begin()->second;  // Any will do.
  const std::pair key{shape.topk, shape.row_bytes};
  if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  const auto [topk, row_bytes] = shape.verb == Verb::barrier ? std::pair{1, 16} : key;
  const Program program = program_for(topk, row_bytes, masks_late(call));
  Kernels kernels{};
#define PAGEWELL_FIND(step) kernels[raw(Step::step)] = launcher_->find(toolchain_, program, "pagewell_ep_" #step);
  PAGEWELL_EP_STEPS(PAGEWELL_FIND)
#undef PAGEWELL_FIND
  return kernels_[key] = kernels;
}

const Runner::Kernels& Runner::logfmt_kernels_for(const Call& call) {
  const std::pair key{call.shape.topk, call.shape.row_bytes};
  if (const auto found = logfmt_kernels_.find(key); found != logfmt_kernels_.end()) return found->second;
  const Program program = logfmt_program_for(key.first, key.second, masks_late(call));
  Kernels kernels = kernels_for(call);
#define PAGEWELL_FIND(step) \
  kernels[raw(Step::step)] = launcher_->find(toolchain_, program, "pagewell_ep_logfmt_" #step);
  PAGEWELL_EP_LOGFMT_STEPS(PAGEWELL_FIND)
#undef PAGEWELL_FIND
  return logfmt_kernels_[key] = kernels;
}

void Runner::run(Step step, Call call, const Queue& queue) {
  if (!launcher_) return run_on_host(step, call);
  if (launch(step, call, queue) || call.closing == Closing::none) return;
  const Step closing = step_of(std::exchange(call.closing, Closing::none));
  launch(closing, call, queue);
}

bool Runner::launch(Step step, Call call, const Queue& queue) {
  const Kernel kernel = (is_logfmt(call) ? logfmt_kernels_for(call) : kernels_for(call))[raw(step)];
  const int sms = queue.sms > 0 ? std::min(queue.sms, multiprocessors_) : multiprocessors_;
  const bool limited = sms < multiprocessors_;
  call.part_bytes = part_bytes_for(step, call, sms, limited);
  const Grid grid = grid_for(step, call, sms, limited);
  if (queue.epilogue != Event{} && (step == Step::receive || step == Step::reduce)) {
    launcher_->wait(queue.stream, queue.epilogue);
  }
  if (grid.blocks == 0) return false;
  // To learn which block is the last, each waits for its stores. That would hold up blocks that have yet to start.
  const bool closes = grid.blocks * grid.threads <= multiprocessors_ * block_threads;
  if (!closes) call.closing = Closing::none;
  launcher_->launch(kernel, grid.blocks, grid.threads, queue.stream, &call);
  return closes;
}

void Runner::load_extras() {
  if (!launcher_) return;
  const Program program = extras_program();
#define PAGEWELL_FIND(step, Argument) \
  extras_[raw(Extra::step)] = launcher_->find(toolchain_, program, "pagewell_ep_" #step);
  PAGEWELL_EP_EXTRAS(PAGEWELL_FIND)
#undef PAGEWELL_FIND
}

void Runner::run(Extra step, const void* argument, Offset threads, const Queue& queue) {
  if (threads == 0) return;
  if (!launcher_) {
#define PAGEWELL_RUN(name, Argument) \
  if (step == Extra::name) name(*static_cast<const Argument*>(argument));
    PAGEWELL_EP_EXTRAS(PAGEWELL_RUN)
#undef PAGEWELL_RUN
    return;
  }
  const bool limited = queue.sms > 0 && queue.sms < multiprocessors_;  // As in `grid_for`.
  const Offset block =
      std::min<Offset>(limited || step == Extra::pick_tokens ? block_threads : 256, (threads + 31) / 32 * 32);
  const Offset blocks = std::min<Offset>((threads + block - 1) / block, limited ? queue.sms : 1 << 20);
  launcher_->launch(extras_[raw(step)], static_cast<int>(blocks), static_cast<int>(block), queue.stream, argument);
}

void Runner::write(Range to, const void* from, Stream stream) {
  if (launcher_) {
    launcher_->write(to, from, stream);
  } else {
    std::memcpy(to_pointer(to.start), from, raw(to.size));
  }
}

}  // namespace pagewell::ep
