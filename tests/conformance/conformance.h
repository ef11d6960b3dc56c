// What every driver must do. Free of any test library, so that it builds wherever there is a device.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "driver/driver.h"

namespace pagewell::conformance {

/// A device, and the ways to use it that lie outside the driver's contract.
class Rig {
 public:
  Rig() = default;
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  virtual ~Rig() = default;

  virtual std::unique_ptr<Driver> open_driver() = 0;

  /// Whether a check may take all the device's memory for a moment.
  [[nodiscard]] virtual bool may_exhaust() const = 0;

  /// If not, `fill` and `holds` are never called.
  [[nodiscard]] virtual bool has_memory() const = 0;
  /// Both have finished on return.
  virtual void fill(Range range, std::uint8_t value) = 0;
  virtual bool holds(Range range, std::uint8_t value) = 0;

  /// If not, none of the rest is called.
  [[nodiscard]] virtual bool queues_work() const { return false; }
  virtual Stream create_stream() { return {}; }
  virtual void destroy_stream(Stream /*stream*/) {}
  /// Queues work that does not finish before `resume`.
  virtual void stall(Stream /*stream*/) {}
  /// Lets stalled work finish, though not at once: only a wait is sure to outlast it.
  virtual void resume() {}
  virtual void begin_capture(Stream /*stream*/) {}
  /// Throws if the capture was spoilt.
  virtual void end_capture(Stream /*stream*/) {}
};

struct Check {
  const char* name;
  /// Null if it suits every rig.
  bool (*applies)(const Rig&, const Capabilities&);
  /// Throws on failure.
  void (*run)(Rig&, std::unique_ptr<Driver>&);
};

std::span<const Check> checks();

/// Runs the check on a newly opened driver. False if it does not apply; throws if it fails.
bool run(const Check& check, Rig& rig);

std::unique_ptr<Rig> host_rig();
/// Device 0. `Code::unavailable` if there is none.
std::unique_ptr<Rig> cuda_rig(bool may_exhaust);
std::unique_ptr<Rig> ascend_rig(bool may_exhaust);

}  // namespace pagewell::conformance
