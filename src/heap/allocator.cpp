#include "heap/allocator.h"

#include <limits>

#include "heap/out_of_memory.h"

namespace pagewell {

/// Keeps a request's lane, which it makes if need be, while the request goes without the lock.
class Allocator::Visit {
 public:
  Visit(Allocator& allocator, const Request& request, bool spills) : lock_{allocator.lock_} {
    const Locked locked{*lock_};
    lane_ = &allocator.lane_for(request, spills);
    ++lane_->visitors;
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    const Locked locked{*lock_};
    --lane_->visitors;
  }

  [[nodiscard]] Lane& lane() const { return *lane_; }
  [[nodiscard]] Arena& arena_for(Bytes size) const {
    const Locked locked{*lock_};
    return lane_->arena_for(size);
  }

 private:
  HeapLock* lock_;
  Lane* lane_ = nullptr;
};

Allocator::Allocator(HeapLock& lock, Driver& driver, Lanes& lanes, Pools& pools, Blocks& blocks, Slots& slots,
                     IdlePages& idle, Supplier& supplier, Segments& segments, Reclaimer& reclaimer, Mover& mover,
                     Balancer& balancer, Quota& quota, Fences& fences, Captures& captures, Stats& stats,
                     Barrier& barrier)
    : lock_{&lock},
      driver_{&driver},
      capabilities_{driver.capabilities()},
      lanes_{&lanes},
      pools_{&pools},
      blocks_{&blocks},
      slots_{&slots},
      idle_{&idle},
      supplier_{&supplier},
      segments_{&segments},
      reclaimer_{&reclaimer},
      mover_{&mover},
      balancer_{&balancer},
      quota_{&quota},
      fences_{&fences},
      captures_{&captures},
      stats_{&stats},
      barrier_{&barrier} {}

// The warm path: no driver call, no event and no host allocation

Address Allocator::allocate(const Request& request) {
  if (request.size > quota_->largest_block()) [[unlikely]] {
    refuse(request, concat("the device has only ", quota_->device_total(), " in all"));
  }
  if (request.stream.external) [[unlikely]] {
    captures_->review(request.stream.handle);
    fences_->note({driver_, request.stream});
  }
  if (blocks_->any_deferred()) [[unlikely]] {
    blocks_->collect(Occasion::allocation);
    mover_->settle_frees();
  }
  const Bytes size = capabilities_.block_size(request.size);
  {
    const Locked locked{*lock_};
    if (Lane* const lane = lanes_->find(request)) [[likely]] {
      if (Span* const block = place_warm(lane->arena_for(size), size)) return hand_out(*block, request);
    }
  }
  return allocate_slowly({.request = request, .size = size});
}

Span* Allocator::place_warm(Arena& arena, Bytes size) {
  if (at_the_limit_ || arena.residence->moving || arena.residence->paused) [[unlikely]] {
    return nullptr;
  }
  if (arena.source != nullptr) [[unlikely]] {
    return segments_->try_place(arena, size);
  }
  const Spot spot = arena.find_spot(size, arena.candidates_for(size));
  if (!spot) return nullptr;
  arena.prepare();
  Extent& extent = *spot.hole->extent;
  const std::optional<std::uint16_t> view = slots_->try_attach(extent, spot.offset, size);
  if (!view) return nullptr;
  blocks_->owned().expect(extent.views[*view].base + spot.offset);
  Span* const block = arena.carve(spot.hole, spot.offset, size);
  block->view = *view;
  return block;
}

Address Allocator::hand_out(Span& block, const Request& request) noexcept {
  blocks_->hand_out(block, request.size);
  return block.address();
}

// With room to grow

[[gnu::noinline]] Address Allocator::allocate_slowly(Pending pending) {
  RoomSeeker seeker{quota_->turns(), capabilities_.host_pages};
  for (bool headroom = seeker.leaves_headroom();;) {
    pending.margin = std::max(pending.request.margin, headroom ? headroom_for_driver(quota_->device_total()) : 0_B);
    if (const Address address = try_slowly(pending); address != Address{}) return address;
    const bool again = await_turn(pending, seeker);
    if (!again && !headroom) break;
    headroom = again && seeker.leaves_headroom();
  }

  const Finally settle{[this] { mover_->settle_frees(); }};
  if (const Address address = place_after_moving(pending); address != Address{}) return address;
  const Barrier::Pass paged_in{*barrier_};
  const Address address = spill(pending);
  if (address == Address{}) refuse(pending.request, pending.cause);
  return address;
}

bool Allocator::may_take_over_a_lane(const Request& request) {
  const Locked locked{*lock_};
  return lanes_->may_take_over(request);
}

Lane& Allocator::lane_for(const Request& request, bool spills) {
  idle_->admit(request.stream.handle);
  Lane* const taken = lanes_->take_over(request, spills, fences_->latest_passed());
  if (taken == nullptr) return lanes_->find_or_add(request, spills);
  for (Arena* arena : taken->arenas()) slots_->change_stream(*arena, request.stream.handle);
  return *taken;
}

/// Zero if the device has no room.
Address Allocator::try_slowly(Pending& pending) {
  const Request& request = pending.request;
  const Barrier::Pass paged_in{*barrier_};
  fences_->note({driver_, request.stream});
  if (may_take_over_a_lane(request)) {
    fences_->advance(request.stream.handle, request.outside_captures);
  } else {
    fences_->tick(request.stream.handle);
  }
  if (request.region != RegionId{}) attempt([this] { reclaimer_->sweep(); });  // It can do without.
  const Visit visit{*this, request, false};
  Arena& arena = visit.arena_for(pending.size);
  try {
    return place(arena, pending);
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    pending.cause = error.what();
  }
  const Finally settle{[this] { mover_->settle_frees(); }};
  return place_at_the_limit(visit.lane(), arena, pending);
}

Address Allocator::place(Arena& arena, const Pending& pending) {
  const Request& request = pending.request;
  const Need need{.effort = pending.effort,
                  .stream = Slots::stream_of(arena),
                  .caller = request.stream.handle,
                  .block = pending.size,
                  .margin = pending.margin,
                  .outside_captures = request.outside_captures,
                  .borrows = pending.borrows,
                  .tight = pending.tight};
  if (arena.source != nullptr) {
    {
      const Locked locked{*lock_};
      if (Span* const block = segments_->try_place(arena, pending.size)) return hand_out(*block, request);
    }
    Span& block = segments_->place(arena, need);
    const Locked locked{*lock_};
    return hand_out(block, request);
  }
  for (;; mover_->await()) {
    const InTurn turn{*lock_};
    if (arena.residence->moving) continue;
    if (arena.residence->paused) {
      throw Error{Code::wrong_state, "cannot allocate in a paused region. Resume it first."};
    }
    if (pending.effort != Effort::waiting) return hand_out(supplier_->place(arena, need), request);

    // Other threads could reuse what this wait frees, and free it again under new work, for ever.
    at_the_limit_ = true;
    const Finally reopen{[this]() PAGEWELL_LOCKED { at_the_limit_ = false; }};
    lock_->unlocked([&] { blocks_->collect_all(need.caller); });
    return hand_out(supplier_->place(arena, need), request);
  }
}

// At the limit

Address Allocator::place_at_the_limit(Lane& lane, Arena& first, Pending& pending) {
  const Stream caller = pending.request.stream.handle;
  if (!pending.no_copies) pending.no_copies.emplace(*balancer_);
  bool spilling = false;
  {
    const Locked locked{*lock_};
    ++stats_->retries;
    spilling = stats_->spilled_bytes.current != 0 && spill_allowed();
  }
  pending.effort = fences_->can_wait(caller) ? Effort::waiting : Effort::thrifty;
  if (first.source != nullptr) blocks_->collect_all(caller);

  Address address = place_in_any_arena(lane, first, pending);
  if (address == Address{} && reclaim_abandoned(pending)) address = place_in_any_arena(lane, first, pending);
  if (address == Address{} && release_all_idle(pending)) address = place_in_any_arena(lane, first, pending);
  if (address == Address{}) address = borrow(pending);
  // Asking takes time, and while the heap spills nearly every large request comes this far.
  if (Budget* const budget = quota_->budget();
      address == Address{} && budget != nullptr && !spilling &&
      budget->ask_neighbours(round_up(pending.size, first.page_size) + first.page_size)) {
    address = place_in_any_arena(lane, first, pending);
  }
  return address;
}

/// Whether to try again, after other programs have made room.
bool Allocator::await_turn(Pending& pending, RoomSeeker& seeker) {
  if (!seeker.can_wait()) return false;
  // Each end of the block may take a page more, or share one that is there.
  const Bytes ends = capabilities_.large_page * 2;
  Bytes idle{};
  {
    const Locked locked{*lock_};
    const Bytes under_caps = quota_->room_under_caps();
    if (pending.effort == Effort::waiting) idle = stats_->idle_bytes;
    if (pending.size + capabilities_.small_page > under_caps + idle) return false;
  }
  const Bytes wanted = excess(pending.size, idle) + ends + pending.margin;
  if (!seeker.wait(std::max(excess(pending.size, idle + ends), 1_B), wanted)) return false;
  pending.borrows = seeker.borrows();
  return true;
}

/// Another arena may have a hole, or room for its size of page, where the first has not.
Address Allocator::place_in_any_arena(Lane& lane, Arena& first, Pending& pending) {
  std::vector<std::pair<Arena*, bool>> ways{{&first, false}};
  {
    const Locked locked{*lock_};
    const bool has_large = lane.large.source == nullptr && (&first != &lane.small || !lane.large.unused());
    if (has_large && &first != &lane.large) ways.emplace_back(&lane.large, false);
    if (&first != &lane.giant && !lane.giant.unused()) ways.emplace_back(&lane.giant, false);
    // A heap that spills is at its limit again and again, and would split and join the same slots for ever.
    const bool spilling = stats_->spilled_bytes.current != 0 && spill_allowed() && may_spill(pending.request);
    if (has_large && !lane.large.keeps_pages() && !spilling && pending.effort == Effort::waiting) {
      if (!lane.giant.unused()) ways.emplace_back(&lane.giant, true);
      ways.emplace_back(&lane.large, true);
    }
    // Small pages take 16 times as long to map, so a large block gets them only if it has no other way to be exact.
    const bool quick =
        pending.size <= capabilities_.large_page * 2 || lane.large.keeps_pages() || pending.effort != Effort::waiting;
    if (&first != &lane.small && lane.small.source == nullptr && quick) ways.emplace_back(&lane.small, false);
  }
  const Finally loose_again{[&] { pending.tight = false; }};
  for (const auto& [arena, tight] : ways) {
    try {
      pending.tight = tight;
      return place(*arena, pending);
    } catch (const Error& error) {
      if (error.code() != Code::out_of_memory) throw;
      if (arena == &first && !tight) pending.cause = error.what();
    }
  }
  return {};
}

/// Frees what dead pools left, if that could be enough.
bool Allocator::reclaim_abandoned(const Pending& pending) {
  if (pending.effort != Effort::waiting) return false;
  {
    const Locked locked{*lock_};
    const Bytes abandoned = reclaimer_->abandoned();
    if (abandoned == 0_B) return false;
    const Bytes room = quota_->room_on_device(pending.margin).least();
    // With spill, every page that it frees is one less on the host.
    if (pending.size > room + stats_->idle_bytes + abandoned + quota_->spill_limit() + capabilities_.large_page * 2)
      return false;
    reclaimer_->empty_dead_pools();
  }
  if (fences_->wait(pending.request.stream.handle)) reclaimer_->return_spare_segments();
  return true;
}

/// If the request should have fitted, the driver or the pool's allocator needs more room than it shows.
bool Allocator::release_all_idle(const Pending& pending) {
  if (pending.effort != Effort::waiting) return false;
  {
    const Locked locked{*lock_};
    if (stats_->idle_bytes == 0_B) return false;
    const Bytes room = quota_->room_on_device(pending.margin).least();
    // Rounding adds at most a page at each end, or a shared segment.
    const Bytes rounding = capabilities_.large_page * 2 + capabilities_.small_page * Segments::shared_segment_pages;
    if (pending.size + rounding > room + stats_->idle_bytes) return false;
  }
  if (!fences_->wait(pending.request.stream.handle)) return false;
  reclaimer_->release_idle(Tier::device);
  return true;
}

/// From the free space of a pool that is lent.
Address Allocator::borrow(const Pending& pending) {
  const Request& request = pending.request;
  if (request.pool != PoolId{} || request.region != RegionId{}) return {};
  std::vector<PoolId> lent;
  const InTurn turn{*lock_};
  for (const auto& [id, pool] : pools_->all()) {
    if (pool.lent) lent.push_back(id);
  }
  for (const PoolId id : lent) {
    Lane* const lane = lanes_->find({.stream = request.stream, .pool = id});
    if (lane == nullptr) continue;
    for (Arena* arena : lane->arenas()) {
      if (arena->source != nullptr) {
        if (Span* const block = segments_->try_place(*arena, pending.size)) return hand_out(*block, request);
        continue;
      }
      const Spot spot = arena->find_spot(pending.size, std::numeric_limits<std::size_t>::max());
      if (!spot || spot.new_pages != 0) continue;
      return hand_out(
          supplier_->place(*arena, {.effort = pending.effort, .caller = request.stream.handle, .block = pending.size}),
          request);
    }
  }
  return {};
}

/// Has sparse pages split, and with spill on, cold ones evicted.
Address Allocator::place_after_moving(Pending& pending) {
  // The first guess is the least that could do, and other threads may take what is freed.
  for (std::uint64_t tries = 0; tries < 4 && pending.effort == Effort::waiting; ++tries) {
    Bytes lacking{};
    {
      const Locked locked{*lock_};
      const Bytes room = quota_->room_on_device(pending.margin).least();
      const Bytes page = tries == 0 ? capabilities_.small_page : capabilities_.large_page;
      const bool whole_pages = stats_->spilled_bytes.current != 0 && pending.size > capabilities_.large_page * 2;
      const Bytes size = whole_pages ? round_up(pending.size, capabilities_.large_page) : pending.size;
      lacking = std::max(excess(size, room + stats_->idle_bytes), page);
    }
    const bool may_evict = spill_allowed();
    if (!balancer_->make_room({.lacking = lacking, .may_evict = may_evict, .may_spill = may_spill(pending.request)})) {
      break;
    }
    announce_spill();
    const Barrier::Pass paged_in{*barrier_};
    const Visit visit{*this, pending.request, false};
    const Address address = place_in_any_arena(visit.lane(), visit.arena_for(pending.size), pending);
    if (address != Address{}) return address;
  }
  return {};
}

bool Allocator::make_room(Bytes size) {
  const bool made = balancer_->make_room({.lacking = size, .may_evict = spill_allowed()});
  if (made) announce_spill();
  return made;
}

void Allocator::announce_spill() {
  const Locked locked{*lock_};
  if (const SpillNotice notice = spill_notice_; notice != nullptr && stats_->spilled_bytes.current != 0) {
    lock_->unlocked([&] { attempt([&] { notice(*driver_); }); });
  }
}

bool Allocator::spill_forbidden() const {
  const std::atomic<int>* const count = forbidding_;
  return count != nullptr && *count != 0;
}

/// A block for which nothing is cold enough to leave goes to a lane of its own. Its slots get device pages while there
/// are any and host pages after that, which stay mapped there for the next such block.
Address Allocator::spill(Pending& pending) {
  if (quota_->spill_limit() == 0_B || !may_spill(pending.request)) return {};
  if (spill_forbidden()) {
    pending.cause += ", and no_spill is in force";
    return {};
  }
  const Visit visit{*this, pending.request, true};
  Lane& lane = visit.lane();
  Address address{};
  try {
    address = place(pending.size <= lane.small.page_size / 2 ? lane.small : lane.large, pending);
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    pending.cause = concat(pending.cause, ", and it cannot spill: ", error.what());
    return {};
  }
  balancer_->note_spill({address, pending.size});
  announce_spill();
  return address;
}

void Allocator::refuse(const Request& request, const std::string& cause) {
  Shortage shortage{.request = request,
                    .cause = cause,
                    .stats = {},
                    .limit = {},
                    .possible = request.size <= quota_->largest_block(),
                    .could_spill = quota_->spill_limit() == 0_B && may_spill(request),
                    .capturing = false};
  attempt([&] { shortage.capturing = !fences_->can_wait(request.stream.handle); });
  {
    const Locked locked{*lock_};
    ++stats_->failures;
    shortage.stats = *stats_;
    shortage.limit = quota_->limit();
  }
  if (Budget* const budget = quota_->budget()) budget->count({.out_of_memory_errors = 1});
  throw explain(shortage, *driver_, quota_->budget());
}

}  // namespace pagewell
