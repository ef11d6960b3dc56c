// Meets a request: at once if its pages are in place, else by getting pages, and at the limit by one way after another.
#pragma once

#include <atomic>

#include "heap/blocks.h"
#include "move/balancer.h"

namespace pagewell {

inline bool may_spill(const Request& request) {
  return request.pool == PoolId{} && memory_of(request.region) == Memory::paged;
}

class Allocator {
 public:
  using SpillNotice = void (*)(const Driver&);

  Allocator(HeapLock& lock, Driver& driver, Lanes& lanes, Pools& pools, Blocks& blocks, Slots& slots, IdlePages& idle,
            Supplier& supplier, Segments& segments, Reclaimer& reclaimer, Mover& mover, Balancer& balancer,
            Quota& quota, Fences& fences, Captures& captures, Stats& stats, Barrier& barrier);

  /// The size is not zero.
  Address allocate(const Request& request) PAGEWELL_UNLOCKED;
  /// For a move that lacks room. It splits pages, and with spill on evicts others. False if that would not be enough.
  bool make_room(Bytes size) PAGEWELL_UNLOCKED;
  void notify_of_spills(SpillNotice notice) { spill_notice_ = notice; }
  void forbid_spills_by(const std::atomic<int>* count) { forbidding_ = count; }

 private:
  class Visit;

  /// One request on its way.
  struct Pending {
    const Request& request;
    Bytes size;  // Rounded.
    Effort effort = Effort::usual;
    Bytes margin = request.margin;
    bool borrows = false;
    bool tight = false;
    std::string cause{};  // Of the refusal that the error will name.
    std::optional<Balancer::NoCopies> no_copies{};
  };

  Span* place_warm(Arena& arena, Bytes size) PAGEWELL_LOCKED;
  Address hand_out(Span& block, const Request& request) noexcept PAGEWELL_LOCKED;

  Address allocate_slowly(Pending pending) PAGEWELL_UNLOCKED;
  bool may_take_over_a_lane(const Request& request) PAGEWELL_UNLOCKED;
  Lane& lane_for(const Request& request, bool spills) PAGEWELL_LOCKED;
  Address try_slowly(Pending& pending) PAGEWELL_UNLOCKED;
  bool await_turn(Pending& pending, RoomSeeker& seeker) PAGEWELL_UNLOCKED;
  Address place(Arena& arena, const Pending& pending) PAGEWELL_UNLOCKED;
  Address place_at_the_limit(Lane& lane, Arena& first, Pending& pending) PAGEWELL_UNLOCKED;
  Address place_in_any_arena(Lane& lane, Arena& first, Pending& pending) PAGEWELL_UNLOCKED;
  bool reclaim_abandoned(const Pending& pending) PAGEWELL_UNLOCKED;
  bool release_all_idle(const Pending& pending) PAGEWELL_UNLOCKED;
  Address borrow(const Pending& pending) PAGEWELL_UNLOCKED;
  Address place_after_moving(Pending& pending) PAGEWELL_UNLOCKED;
  [[nodiscard]] bool spill_forbidden() const;
  [[nodiscard]] bool spill_allowed() const { return quota_->spill_limit() != 0_B && !spill_forbidden(); }
  void announce_spill() PAGEWELL_UNLOCKED;
  Address spill(Pending& pending) PAGEWELL_UNLOCKED;
  [[noreturn]] void refuse(const Request& request, const std::string& cause) PAGEWELL_UNLOCKED;

  HeapLock* lock_;
  Driver* driver_;
  Capabilities capabilities_;
  Lanes* lanes_;
  Pools* pools_;
  Blocks* blocks_;
  Slots* slots_;
  IdlePages* idle_;
  Supplier* supplier_;
  Segments* segments_;
  Reclaimer* reclaimer_;
  Mover* mover_;
  Balancer* balancer_;
  Quota* quota_;
  Fences* fences_;
  Captures* captures_;
  Stats* stats_;
  Barrier* barrier_;
  std::atomic<SpillNotice> spill_notice_{nullptr};
  std::atomic<const std::atomic<int>*> forbidding_{nullptr};
  bool at_the_limit_ PAGEWELL_RECORD = false;  // A request has the turn and may be waiting. The others queue behind it.
};

}  // namespace pagewell
