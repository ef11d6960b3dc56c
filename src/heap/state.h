// Everything behind one heap's lock. The methods here expect it held.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "heap/backing.h"
#include "heap/backlog.h"
#include "heap/block_table.h"
#include "heap/deferred_frees.h"
#include "heap/heap.h"
#include "heap/lifetimes.h"
#include "heap/lock.h"

namespace pagewell {

struct LaneKey {
  PoolId pool;
  RegionId region{};
  Stream stream{};
  bool transient = false;
  bool spills = false;

  friend auto operator<=>(const LaneKey&, const LaneKey&) = default;
};

/// The placement of one stream within one pool. Small blocks are kept apart, so that a few survivors among them cannot
/// hold large pages. So are blocks that will soon be freed, so that they leave no holes among the lasting ones.
struct Lane {
  Lane(const ArenaTraits& traits, const Capabilities& capabilities)
      : small{traits, capabilities, Arena::Kind::small},
        large{traits, capabilities, Arena::Kind::large},
        brief{traits, capabilities, Arena::Kind::brief} {}

  std::array<Arena*, 3> arenas() { return {&small, &large, &brief}; }
  [[nodiscard]] bool unused() const { return small.unused() && large.unused() && brief.unused(); }

  Arena small;
  Arena large;
  Arena brief;  // Of large pages too.
};

struct Pool {
  int references = 0;
  std::shared_ptr<SegmentSource> source;
  bool lent = false;
  bool whole_segments = false;
};

/// Gives a region for foreign consumers its segments.
class SharerSource final : public SegmentSource {
 public:
  SharerSource(Driver& driver, Stats& stats, Memory kind) : driver_{&driver}, stats_{&stats}, kind_{kind} {}

  Address allocate(Bytes size, Stream /*stream*/) override {
    ++stats_->driver_calls;
    return driver_->sharer().allocate(kind_, size);
  }
  void free(Range segment) override {
    ++stats_->driver_calls;
    driver_->sharer().free(kind_, segment);
  }

 private:
  Driver* driver_;
  Stats* stats_;
  Memory kind_;
};

struct LeaseRecord {
  Span* block;
  std::string holder;
};

struct HeapState {
  explicit HeapState(std::unique_ptr<Driver> device);

  // allocate.cpp
  Lane& lane_for(const Request& request, bool spills = false);
  Span* place(Arena& arena, Bytes size, Effort effort);
  Span* place_at(Arena& arena, const Spot& spot, Bytes size, Effort effort);
  Span* place_or_refuse(Lane& lane, Arena& first, const Request& request, Bytes size);
  Span* place_after_refusal(Lane& lane, Arena& first, const Request& request, Bytes size, std::string cause);
  /// `enter`, then `count`.
  void hand_out(Span& block, Bytes requested) noexcept;
  void enter(Span& block, Bytes requested) noexcept;
  void count(const Span& block) noexcept;
  Bytes free(Address address) noexcept;
  void take_back(Span& block) noexcept;
  void free_after_streams(Span& block) noexcept;
  void complete_free(Span& block) noexcept;
  void collect_deferred(bool wait);
  [[nodiscard]] bool capturing() const { return timelines.capturing() || unannounced_capture; }
  [[nodiscard]] Effort usual_effort() const { return capturing() ? Effort::quiet : Effort::usual; }
  [[nodiscard]] Effort last_effort() const { return capturing() ? Effort::quiet : Effort::desperate; }

  // backlog.cpp. Where these decline, they finish the backlog.
  bool put_off(Address address) noexcept;
  Span* place_ahead(Arena& arena, Bytes size, Bytes requested);

  // spill.cpp
  /// Null if it cannot, with the reason added to `cause`.
  Span* spill(const Request& request, Bytes size, std::string& cause);

  // out_of_memory.cpp
  [[noreturn]] void refuse(const Request& request, const std::string& cause);
  [[nodiscard]] Bytes pinned_bytes();

  // pools.cpp
  Pool& referenced_pool(PoolId id);
  Span* place_in_source(Arena& arena, Bytes size, Effort effort);
  [[nodiscard]] bool keeps_segments_whole(const Arena& arena) const;
  Span* borrow(const Request& request, Bytes size);
  void return_segment(Extent& extent);
  void return_empty_segments(Arena& arena);

  // trim.cpp
  /// Those that are empty and in no pool with references.
  std::vector<Extent*> unused_extents();
  void remove_extent(Extent& extent);

  template <class Visit>
  void for_each_arena(Visit visit) {
    for (auto& [key, lane] : lanes) {
      for (Arena* arena : lane.arenas()) visit(*arena);
    }
  }
  template <class Visit>
  void for_each_arena_of(PoolId pool, Visit visit) {
    for (auto at = lanes.lower_bound({.pool = pool}); at != lanes.end() && at->first.pool == pool; ++at) {
      for (Arena* arena : at->second.arenas()) visit(*arena);
    }
  }

  StateLock mutex{*this};
  std::mutex capture_gate;  // With `mutex`, guards changes to whether a capture is under way.
  std::unique_ptr<Driver> driver;
  Capabilities capabilities;
  Bytes device_total;
  void (*notify_of_spill)(const Driver&) = nullptr;
  Bytes largest_block = device_total;
  Stats stats;
  Journal journal;
  Timelines timelines;
  PagePool pages;
  Addresses addresses;
  Backing backing;
  BlockTable owned;
  Backlog backlog;
  Lifetimes lifetimes;
  DeferredFrees deferred;
  std::map<PoolId, Pool> pools;
  SharerSource transferable{*driver, stats, Memory::transferable};
  SharerSource plain{*driver, stats, Memory::plain};
  std::map<LeaseId, LeaseRecord> leases;
  std::uint64_t leases_made = 0;
  std::uint64_t blocks_made = 0;
  Epoch offer = 0;                   // The whole device's epoch that `spare_idle` awaits, if any.
  bool unannounced_capture = false;  // The driver has told the allocation under way that a stream is capturing.
  std::set<RegionId> paused_regions;
  std::map<SlotId, std::vector<std::byte>> stranded;  // The contents of slots that a failed unspill left with no page.
  std::map<LaneKey, Lane> lanes;
  std::pair<const LaneKey, Lane>* latest_lane = nullptr;
};

inline bool may_spill(const Request& request) {
  return request.pool == PoolId{} && memory_of(request.region) == Memory::paged;
}

inline Block describe(const Span& block) {
  const Arena& arena = *block.extent->arena;
  return {.address = block.address(),
          .size = block.size,
          .requested = block.requested,
          .stream = arena.stream,
          .pool = arena.pool};
}

}  // namespace pagewell
