// What the gate knows of one device, in the terms of the driver contract.
#pragma once

#include "driver/driver.h"

namespace pagewell::cuda {

/// It needs `gate_in_use`. In a forked child, where the gate's locks may be stuck, it sees nothing.
class GateView final : public Watch, public Guard {
 public:
  explicit GateView(int device);

  bool follow(Stream stream) override;
  std::vector<UsedStream> used_streams() override;
  std::uint64_t unlisted_work() override;
  bool while_quiet(const std::function<void()>& step) override;
  Door* door() override;
  bool has_unseen_work() override;
  [[nodiscard]] const std::atomic<int>& captures() const override { return *captures_; }
  bool hold_captures() noexcept override;
  void release_captures() noexcept override;
  std::map<std::string, Bytes> libraries() override;

  [[nodiscard]] bool notices() const override { return true; }
  void watch(std::span<const Range> ranges) override;
  void await_calls() override;

 private:
  int device_;
  const std::atomic<int>* captures_;
  bool has_context_events_;
};

}  // namespace pagewell::cuda
