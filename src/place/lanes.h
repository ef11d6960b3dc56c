// Which lane a request belongs to.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <vector>

#include "place/pools.h"

namespace pagewell {

struct LaneKey {
  PoolId pool;
  RegionId region{};
  Stream stream{};
  bool spills = false;

  friend auto operator<=>(const LaneKey&, const LaneKey&) = default;
};

/// The placement of one stream within one pool and region. Small blocks are kept apart, so that a few survivors among
/// them cannot hold large pages.
struct Lane {
  Lane(const ArenaTraits& traits, const Capabilities& capabilities)
      : small{traits, capabilities, Arena::Kind::small},
        large{traits, capabilities, Arena::Kind::large},
        giant{traits, capabilities, Arena::Kind::giant} {
    const bool paged_region =
        traits.region != RegionId{} && traits.source == nullptr && !traits.keeps_pages() && !traits.spills;
    if (paged_region && giant.page_size != large.page_size) giant_from = capabilities.giant_from;
  }

  std::array<Arena*, 3> arenas() { return {&small, &large, &giant}; }
  [[nodiscard]] bool unused() const { return visitors == 0 && small.unused() && large.unused() && giant.unused(); }
  [[nodiscard]] bool vacant() const { return visitors == 0 && small.live + large.live + giant.live == 0_B; }
  [[nodiscard]] Epoch last_free() const { return std::max({small.last_free, large.last_free, giant.last_free}); }

  Arena& arena_for(Bytes size) {
    if (size <= small.page_size / 2) return small;
    if (giant_from != 0_B && only_grows(size)) [[unlikely]] {
      return giant;
    }
    if (large.source != nullptr || !large.unused()) return large;
    // A lane starts on small pages, since a stream or graph that needs little should not hold a large one. They take
    // long to map, which a stream that is made for one request cannot afford.
    const Bytes start = large.external ? large.page_size / 4 : large.page_size * 2;
    return small.backed + size <= start ? small : large;
  }

  /// Weights and caches are made once, so giant pages waste nothing under them. Under blocks that come and go they
  /// would.
  [[nodiscard]] bool only_grows(Bytes size) const {
    const Bytes live = large.live + giant.live;
    return live + size >= giant_from && large.freed + giant.freed <= live / 8;
  }

  Bytes giant_from{};  // Zero if it never uses giant pages.
  Arena small;
  Arena large;
  Arena giant;
  int visitors = 0;  // Requests that refer to it while they do not hold the lock.
};

class Lanes {
 public:
  /// Gives the source of a region that is not paged.
  using SourceOf = std::function<std::shared_ptr<SegmentSource>(Memory)>;

  Lanes(Pools& pools, const Capabilities& capabilities, SourceOf source_of)
      : pools_{&pools}, capabilities_{capabilities}, source_of_{std::move(source_of)} {}

  /// Null if the request is the first of its kind. `Code::invalid_argument` if its pool has no references.
  Lane* find(const Request& request, bool spills = false) PAGEWELL_LOCKED {
    const LaneKey key{
        .pool = request.pool, .region = request.region, .stream = request.stream.handle, .spills = spills};
    return latest_ != nullptr && latest_->first == key ? &latest_->second : search(key);
  }
  Lane& find_or_add(const Request& request, bool spills) PAGEWELL_LOCKED;
  /// Mapping a lane costs far more than a short-lived stream's work, and the driver may give each such stream a new
  /// handle. So an external stream that has no lane takes another's vacant one, once its last free has passed.
  /// Null if it takes none. The caller gives the lane's arenas their new stream.
  Lane* take_over(const Request& request, bool spills, Epoch passed) PAGEWELL_LOCKED;
  /// Whether it would, if every epoch had passed.
  bool may_take_over(const Request& request) PAGEWELL_LOCKED;
  /// Call it when a pool loses its last reference.
  void forget_latest() PAGEWELL_LOCKED { latest_ = nullptr; }

  /// A region's spilled blocks have a record of their own, since they can move without the rest.
  Residence& residence(RegionId region, bool spills) PAGEWELL_LOCKED { return residences_[{region, spills}]; }

  [[nodiscard]] std::vector<Arena*> arenas() PAGEWELL_LOCKED;
  [[nodiscard]] std::vector<Arena*> arenas_of(PoolId pool) PAGEWELL_LOCKED;
  [[nodiscard]] std::size_t size() const PAGEWELL_LOCKED { return lanes_.size(); }

  /// Forgets unused lanes, and the dead pools and the regions that then have none. Returns those pools' sources, for
  /// the caller to destroy without the lock.
  std::vector<std::shared_ptr<SegmentSource>> erase_unused() PAGEWELL_LOCKED;

 private:
  LaneKey canonical(LaneKey key) PAGEWELL_LOCKED;
  std::map<LaneKey, Lane>::iterator to_take_over(const Request& request, bool spills, Epoch passed) PAGEWELL_LOCKED;
  Lane* search(LaneKey key) PAGEWELL_LOCKED;

  Pools* pools_;
  Capabilities capabilities_;
  SourceOf source_of_;
  std::map<std::pair<RegionId, bool>, Residence> residences_ PAGEWELL_RECORD;
  std::map<LaneKey, Lane> lanes_ PAGEWELL_RECORD;
  std::pair<const LaneKey, Lane>* latest_ PAGEWELL_RECORD = nullptr;
};

}  // namespace pagewell
