// Reservations: the addresses of extents and their views.
#pragma once

#include "heap/arena.h"

namespace pagewell {

class Addresses {
 public:
  Addresses(Driver& driver, Bytes device_total, Stats& stats)
      : driver_{&driver}, capabilities_{driver.capabilities()}, device_total_{device_total}, stats_{&stats} {}

  /// An extent with room for at least `size`, and one view.
  Extent& add_extent(Arena& arena, Bytes size);
  std::uint32_t add_view(Extent& extent);
  /// The extent is empty and has no mappings.
  void remove_extent(Extent& extent);

  /// Whether addresses can still be spent on speed.
  [[nodiscard]] bool plentiful() const;
  std::uint32_t next_serial() { return serial_++; }

 private:
  Address reserve(Bytes size);

  Driver* driver_;
  Capabilities capabilities_;
  Bytes device_total_;
  Stats* stats_;
  Bytes reserved_{};
  std::uint32_t serial_ = 0;
};

}  // namespace pagewell
