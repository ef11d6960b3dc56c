#include "heap/addresses.h"

#include <limits>

#include "base/error.h"

namespace pagewell {
namespace {

// A process has 128 TiB of addresses. Past a share of them, further streams and pools get modest extents.
constexpr Bytes generous_until = 8192_GiB;
constexpr Bytes largest_generous_extent = 256_GiB;
constexpr std::uint64_t modest_extent_pages = 1024;

}  // namespace

Extent& Addresses::add_extent(Arena& arena, Bytes size) {
  const Bytes unit = capabilities_.large_page;
  const Bytes least = round_up(size, unit);
  if (least > capabilities_.largest_reservation) {
    throw Error{Code::out_of_memory, "no block on this device can exceed ", capabilities_.largest_reservation};
  }
  // Holes cost only addresses, so twice the device's memory leaves best fit all the room it wants.
  const Bytes generous = std::min(device_total_, largest_generous_extent / 2) * 2;
  const Bytes modest = std::min(generous, capabilities_.small_page * modest_extent_pages);
  // Few brief blocks are live at once, but their extent soon has all 16 views.
  const Bytes ample = arena.brief ? std::max(modest, generous / 16) : generous;
  Bytes wanted = std::min(arena.small || !plentiful() ? modest : ample, capabilities_.largest_reservation);
  for (;; wanted = wanted / 8) {
    const Bytes length = std::max(least, round_up(wanted, unit));
    try {
      return arena.add_extent({.start = reserve(length), .size = length}, next_serial());
    } catch (const Error& error) {
      if (error.code() != Code::out_of_memory || length == least) throw;
    }
  }
}

std::uint32_t Addresses::add_view(Extent& extent) {
  if (extent.views.size() > std::numeric_limits<decltype(Span::view)>::max()) {
    throw Error{Code::out_of_memory, "the heap has no addresses left for this stream"};
  }
  extent.views.reserve(extent.views.size() + 1);
  View view{.mappings = std::vector<Mapping>(extent.slots.size())};
  view.base = reserve(extent.size);
  extent.views.push_back(std::move(view));
  return static_cast<std::uint32_t>(extent.views.size() - 1);
}

void Addresses::remove_extent(Extent& extent) {
  for (; !extent.views.empty(); extent.views.pop_back()) {
    ++stats_->driver_calls;
    driver_->unreserve({.start = extent.views.back().base, .size = extent.size});
    reserved_ -= extent.size;
  }
  extent.arena->remove_extent(extent);
}

bool Addresses::plentiful() const { return reserved_ <= generous_until; }

Address Addresses::reserve(Bytes size) {
  ++stats_->driver_calls;
  const Address start = driver_->reserve(size);
  reserved_ += size;
  return start;
}

}  // namespace pagewell
