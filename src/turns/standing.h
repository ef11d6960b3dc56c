// What a process that takes turns tells the others. It is stored as it is, so a change needs a new `board_version`.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/units.h"

namespace pagewell::turns {

inline constexpr int board_version = 1;
inline constexpr std::size_t most_devices = 16;

using Clock = std::chrono::system_clock;  // The only one that means the same in every container.
using Time = Clock::time_point;
using Duration = Clock::duration;

/// A hash of a device's UUID. Zero is none.
enum class DeviceKey : std::uint64_t {};

DeviceKey key_of(std::string_view uuid);

enum class Phase : std::uint8_t {
  running,
  draining,  // It holds new work back, and waits for what is queued.
  drained,   // It waits for the rest of its command to drain.
  stopped,   // Its pages may leave.
};

struct Holding {
  DeviceKey device{};
  Bytes movable{};
  Bytes out{};
  Bytes wanted{};  // Free on the device, before it can go on.
};

/// Has a process page out until it has no more than `level` movable. The rest of its command stops with it.
struct Order {
  std::uint64_t process = 0;
  DeviceKey device{};
  Bytes level{};

  friend bool operator==(const Order&, const Order&) = default;
};

struct Standing {
  std::uint64_t process = 0;
  std::uint64_t command = 0;
  std::uint64_t pid = 0;
  std::uint64_t pid_namespace = 0;

  Time written{};
  Time last_active{};
  Duration idle_after{};   // A shorter rest is not worth a switch.
  Time place{};            // In the queue, while it waits.
  Time slice_end{};        // Until then a busy neighbour waits,
  Time short_slice_end{};  // and until then an occasional one.
  Time stepped{};          // While it drains: when it began to, or last let calls through.
  Time refuses_until{};    // It has failed to drain or to save its pages.

  Phase phase = Phase::running;
  std::uint8_t waits = 0;
  std::uint8_t occasional = 0;  // It had been idle until just before it began to wait.
  std::uint8_t alone = 0;       // It has stopped for a reason of its own, and its command need not follow.
  std::uint32_t unused = 0;

  std::array<Holding, most_devices> holdings{};
  std::array<Order, 16> orders{};

  [[nodiscard]] Holding on(DeviceKey device) const {
    for (const Holding& holding : holdings) {
      if (holding.device == device) return holding;
    }
    return {};
  }
};

/// It is added if need be. Null past `most_devices`.
Holding* holding_on(Standing& standing, DeviceKey device);
inline void want(Standing& standing, DeviceKey device, Bytes more) {
  if (Holding* const holding = holding_on(standing, device)) holding->wanted += more;
}

using Record = std::array<std::byte, sizeof(std::uint64_t) + sizeof(Standing)>;

Record encode(const Standing& standing);
/// Empty if it is blank, half written or damaged. Sums of what it gives cannot overflow.
std::optional<Standing> decode(const Record& record);

}  // namespace pagewell::turns
