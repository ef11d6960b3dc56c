#include <cstring>

#include "conformance.h"
#include "driver/drivers.h"

namespace pagewell::conformance {
namespace {

class HostRig final : public Rig {
 public:
  std::unique_ptr<Driver> open_driver() override { return open_host_driver(); }
  [[nodiscard]] bool may_exhaust() const override { return false; }
  [[nodiscard]] bool has_memory() const override { return true; }

  void fill(Range range, std::uint8_t value) override { std::memset(to_pointer(range.start), value, raw(range.size)); }

  bool holds(Range range, std::uint8_t value) override {
    const auto* bytes = static_cast<const std::uint8_t*>(to_pointer(range.start));
    return bytes[0] == value && std::memcmp(bytes, bytes + 1, raw(range.size) - 1) == 0;
  }
};

}  // namespace

std::unique_ptr<Rig> host_rig() { return std::make_unique<HostRig>(); }

}  // namespace pagewell::conformance
