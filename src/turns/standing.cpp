#include "turns/standing.h"

#include <algorithm>
#include <bit>

#include "base/checksum.h"

namespace pagewell::turns {
namespace {

struct Stored {
  std::uint64_t checksum = 0;
  Standing standing;
};
static_assert(std::has_unique_object_representations_v<Stored>);

bool is_sound(const Standing& one) {
  constexpr Bytes largest = 1'000'000_GiB;
  const auto in_range = [](Duration time) { return time >= Duration{} && time < Duration::max() / 2; };
  const auto times = {one.written,         one.last_active, one.place,        one.slice_end,
                      one.short_slice_end, one.stepped,     one.refuses_until};
  return one.process != 0 && one.phase <= Phase::stopped && in_range(one.idle_after) &&
         std::ranges::all_of(times, in_range, &Time::time_since_epoch) &&
         std::ranges::all_of(
             one.holdings, [](const Holding& its) { return std::max({its.movable, its.out, its.wanted}) <= largest; });
}

}  // namespace

DeviceKey key_of(std::string_view uuid) {
  std::uint64_t key = 0;
  for (const char letter : uuid) key = mix(key + static_cast<unsigned char>(letter));
  return DeviceKey{key | 1U};
}

Holding* holding_on(Standing& standing, DeviceKey device) {
  for (Holding& holding : standing.holdings) {
    if (holding.device == DeviceKey{}) holding.device = device;
    if (holding.device == device) return &holding;
  }
  return nullptr;
}

Record encode(const Standing& standing) {
  Stored stored{.standing = standing};
  stored.checksum = checksum(std::bit_cast<Record>(stored));
  return std::bit_cast<Record>(stored);
}

std::optional<Standing> decode(const Record& record) {
  const auto stored = std::bit_cast<Stored>(record);
  if (stored.checksum != checksum(record) || !is_sound(stored.standing)) return {};
  return stored.standing;
}

}  // namespace pagewell::turns
