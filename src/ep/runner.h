// Runs steps: at once on the CPU, or as kernels on a stream.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "driver/cuda/launcher.h"
#include "driver/drivers.h"
#include "ep/steps/call.h"

namespace pagewell::ep {

enum class Step : std::uint8_t {
  quantise,
  admit,
  count,
  signal,
  wait,
  conclude,
  plan,
  send,
  receive,
  push,
  reduce,
  total
};

Step step_of(Closing closing);

/// The steps of steps/extras.h.
enum class Extra : std::uint8_t {
  await_slot,
  copy_slot,
  pass_slot,
  broadcast,
  look_up,
  pick_tokens,
  list_terms,
  add_weights
};

/// Where and how widely a call runs. The CPU ignores it.
struct Queue {
  Stream stream{};
  int sms = 0;       // The most to occupy. Zero means all.
  Event epilogue{};  // If not zero, the step that writes this rank's outputs waits for it.
};

/// The kernels for one shape.
Program program_for(int topk, int row_bytes, bool masks_late);
Program logfmt_program_for(int topk, int row_bytes, bool masks_late);
Program extras_program();

class Runner {
 public:
  Runner(Device device, Toolchain toolchain);

  /// Null on the CPU.
  [[nodiscard]] Launcher* launcher() const { return launcher_.get(); }
  [[nodiscard]] bool capturing(Stream stream) const { return launcher_ && launcher_->capturing(stream); }
  [[nodiscard]] Report& report() const { return *report_; }

  /// It runs `call.closing` too, which a low-latency call never has.
  void run(Step step, Call call, const Queue& queue);
  /// Loading kernels may wait for the device, so this comes when no rank can be waiting for this one.
  void load_extras();
  /// `argument` is of the step's own type, and `threads` is how many have work. It comes after `load_extras`.
  void run(Extra step, const void* argument, Offset threads, const Queue& queue);
  void write(Range to, const void* from, Stream stream);

 private:
  using Kernels = std::array<Kernel, raw(Step::total) + 1>;

  /// False if it has left out `call.closing`.
  bool launch(Step step, Call call, const Queue& queue);
  const Kernels& kernels_for(const Call& call);
  const Kernels& logfmt_kernels_for(const Call& call);

  Toolchain toolchain_;
  std::unique_ptr<Launcher> launcher_;
  int multiprocessors_ = 0;
  std::shared_ptr<Report> report_;
  std::map<std::pair<int, int>, Kernels> kernels_;  // All calls have the same `masks_late`.
  std::map<std::pair<int, int>, Kernels> logfmt_kernels_;
  std::array<Kernel, raw(Extra::add_weights) + 1> extras_{};
};

}  // namespace pagewell::ep
