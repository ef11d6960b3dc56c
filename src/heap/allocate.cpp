// The life of a block.
#include <algorithm>
#include <array>
#include <limits>

#include "base/finally.h"
#include "heap/state.h"

namespace pagewell {
namespace {

/// Moving a block's pages between arenas costs by its size, and the hole that it leaves wastes the same at any size.
constexpr std::uint64_t most_brief_pages = 4;

/// For a block that is not small.
Arena& arena_for(HeapState& heap, Lane& lane, Bytes size) {
  const bool precedent = heap.lifetimes.next_has_precedent(size);
  if (precedent || lane.large.unused()) heap.mutex.catch_up();  // The choice then depends on what has been freed.
  const bool brief = precedent && heap.lifetimes.precedent_was_freed(heap.owned);
  if (lane.large.source != nullptr) return lane.large;
  // A lane starts on small pages, since a stream or graph that needs little should not hold a large one.
  if (lane.large.unused()) return lane.small.backed + size <= lane.large.page_size * 2 ? lane.small : lane.large;
  // A pool's pages cannot move, so there a second arena would only add to the first.
  return brief && !lane.large.pinned && size <= lane.large.page_size * most_brief_pages ? lane.brief : lane.large;
}

}  // namespace

Address Heap::allocate(const Request& request) {
  if (request.size == 0_B) return {};
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex.bare};
  if (request.size > heap.largest_block) [[unlikely]] {
    heap.mutex.catch_up();
    heap.refuse(request, concat("the device has only ", heap.device_total, " in all"));
  }
  if (heap.deferred.any()) [[unlikely]] {
    heap.mutex.catch_up();
    heap.collect_deferred(false);
  }
  const Bytes size = heap.capabilities.block_size(request.size);
  Lane& lane = heap.lane_for(request);
  heap.owned.prepare();
  const bool small = size <= lane.small.page_size / 2;
  Arena& arena = small ? lane.small : arena_for(heap, lane, size);
  Span* block = heap.backlog.any() ? heap.place_ahead(arena, size, request.size) : nullptr;
  if (block == nullptr) [[likely]] {
    try {
      block = heap.place_or_refuse(lane, arena, request, size);
    } catch (const Error& error) {
      if (error.code() != Code::wrong_state) throw;
      heap.unannounced_capture = true;
      const Finally forget{[&] { heap.unannounced_capture = false; }};
      block = heap.place_or_refuse(lane, arena, request, size);
    }
    heap.hand_out(*block, request.size);
  }
  if (!small) heap.lifetimes.note(*block);
  return block->address();
}

Bytes Heap::free(Address address) noexcept {
  const std::scoped_lock lock{state_->mutex};
  return state_->free(address);
}

bool Heap::drop(Address address) noexcept {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex.bare};
  if (heap.owned.size() >= Backlog::least_blocks || heap.backlog.any()) [[unlikely]] {
    if (heap.put_off(address)) return true;
  }
  return heap.free(address) != 0_B;
}

bool Heap::record_stream(Address address, StreamRef stream, Driver& owner) {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  Span* const block = heap.owned.find(address);
  if (block == nullptr) return false;
  const bool own_stream = &owner == heap.driver.get() && stream.handle == block->extent->arena->stream;
  if (!own_stream && owner.capabilities().asynchronous)
    heap.deferred.note_use(*block, heap.timelines.of(owner, stream));
  return true;
}

Lane& HeapState::lane_for(const Request& request, bool spills) {
  LaneKey key{.pool = request.pool,
              .region = request.region,
              .stream = request.stream.handle,
              .transient = request.stream.transient,
              .spills = spills};
  if (latest_lane != nullptr && latest_lane->first == key) [[likely]] {
    return latest_lane->second;
  }
  const Pool* const pool = request.pool == PoolId{} ? nullptr : &referenced_pool(request.pool);
  if (pool != nullptr && pool->source != nullptr) key.region = {};
  if (paused_regions.contains(key.region)) {
    throw Error{Code::wrong_state, "cannot allocate in a paused region. Resume it first."};
  }
  auto found = lanes.find(key);
  if (found == lanes.end()) {
    Timeline& users = pool != nullptr ? timelines.whole_device() : timelines.of(*driver, request.stream);
    pages.admit(users);
    SegmentSource* source = pool != nullptr ? pool->source.get() : nullptr;
    if (memory_of(key.region) == Memory::transferable) source = &transferable;
    if (memory_of(key.region) == Memory::plain) source = &plain;
    const ArenaTraits traits{.stream = key.stream,
                             .pool = key.pool,
                             .region = key.region,
                             .users = &users,
                             .order = pool != nullptr ? nullptr : &users,
                             .pinned = pool != nullptr,
                             .spills = spills,
                             .source = source};
    found = lanes.try_emplace(key, traits, capabilities).first;
  }
  latest_lane = &*found;
  return found->second;
}

Span* HeapState::place(Arena& arena, Bytes size, Effort effort) {
  if (arena.source != nullptr) [[unlikely]] {
    return place_in_source(arena, size, effort);
  }
  const bool any_hole = effort == Effort::desperate;
  Spot spot = arena.find_spot(size, any_hole ? std::numeric_limits<std::size_t>::max() : arena.candidates_for(size));
  if (!spot) [[unlikely]] {
    spot.hole = addresses.add_extent(arena, size).first;
  }
  return place_at(arena, spot, size, effort);
}

Span* HeapState::place_at(Arena& arena, const Spot& spot, Bytes size, Effort effort) {
  arena.prepare();
  const std::uint32_t view =
      arena.source != nullptr ? 0 : backing.attach(*spot.hole->extent, spot.offset, size, effort);
  owned.expect(spot.hole->extent->views[view].base + spot.offset);
  Span* const block = arena.carve(spot.hole, spot.offset, size);
  block->view = static_cast<std::uint16_t>(view);
  return block;
}

Span* HeapState::place_or_refuse(Lane& lane, Arena& first, const Request& request, Bytes size) {
  try {
    return place(first, size, usual_effort());
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    return place_after_refusal(lane, first, request, size, error.what());
  }
}

Span* HeapState::place_after_refusal(Lane& lane, Arena& first, const Request& request, Bytes size, std::string cause) {
  ++stats.retries;
  collect_deferred(true);
  // Another arena may have a hole, or room for its size of page, where this one has not.
  std::array arenas{&lane.large, &lane.brief, &lane.small};
  auto* const chosen = std::ranges::find(arenas, &first);
  std::rotate(arenas.begin(), chosen, chosen + 1);
  const auto try_arenas = [&]() -> Span* {
    for (Arena* arena : arenas) {
      if (arena != &first && (arena->source != nullptr || (!arena->small && arena->unused()))) continue;
      try {
        return place(*arena, size, last_effort());
      } catch (const Error& error) {
        if (error.code() != Code::out_of_memory) throw;
        if (arena == &first) cause = error.what();
      }
    }
    return nullptr;
  };
  if (Span* const block = try_arenas()) return block;

  if (!capturing()) {
    std::vector<Extent*> abandoned = unused_extents();
    std::erase_if(abandoned, [](const Extent* extent) { return extent->arena->source == nullptr; });
    Bytes within_reach = pages.room() + stats.idle_bytes;
    for (const Extent* extent : abandoned) within_reach += extent->size;
    if (!abandoned.empty() && size <= within_reach) {
      timelines.wait_for_device();
      for (Extent* extent : abandoned) return_segment(*extent);
      if (Span* const block = try_arenas()) return block;
    }
  }
  if (Span* const block = borrow(request, size)) return block;
  // Asking takes time, and while the heap spills nearly every large request comes this far.
  if (pages.budget() != nullptr && stats.spilled_bytes.current == 0 &&
      pages.budget()->ask_neighbours(round_up(size, first.page_size) + first.page_size)) {
    if (Span* const block = try_arenas()) return block;
  }
  if (Span* const block = spill(request, size, cause)) return block;
  refuse(request, cause);
}

void HeapState::hand_out(Span& block, Bytes requested) noexcept {
  enter(block, requested);
  count(block);
}

void HeapState::enter(Span& block, Bytes requested) noexcept {
  block.requested = requested;
  block.serial = ++blocks_made;
  owned.insert(block.address(), &block);
}

void HeapState::count(const Span& block) noexcept {
  const Bytes requested = block.requested;
  const bool small = requested <= largest_small_block;
  stats.owned_blocks.add(small, 1);
  stats.owned_bytes.add(small, raw(block.size));
  stats.live_blocks.add(small, 1);
  stats.live_rounded_bytes.add(small, raw(block.size));
  stats.live_bytes.add(small, raw(requested));
  stats.highest_live_bytes = std::max(stats.highest_live_bytes, Bytes{stats.live_bytes.all.current});
  block.extent->arena->live += requested;
  pages.note_live();
  if (journal.observed()) [[unlikely]] {
    journal.show_block(block);
  }
}

Bytes HeapState::free(Address address) noexcept {
  Span* const block = owned.take(address);
  if (block == nullptr) return 0_B;
  const Bytes size = block->size;
  take_back(*block);
  return size;
}

/// The block has left the table of owned ones.
void HeapState::take_back(Span& block) noexcept {
  const bool small = block.requested <= largest_small_block;
  stats.owned_blocks.remove(small, 1);
  stats.owned_bytes.remove(small, raw(block.size));
  if (journal.observed() && !block.extent->arena->paused) [[unlikely]] {
    journal.tell(Change::Kind::free_requested, {block.address(), block.requested}, *block.extent->arena);
  }
  block.state = Span::State::awaiting_streams;
  if (block.leases == 0) free_after_streams(block);
}

void HeapState::free_after_streams(Span& block) noexcept {
  if (block.on_other_streams) [[unlikely]] {
    attempt([&] { deferred.defer(block, timelines.capturing()); });  // Out of host memory, the block is never reused.
    return;
  }
  complete_free(block);
}

void HeapState::complete_free(Span& block) noexcept {
  const bool small = block.requested <= largest_small_block;
  stats.live_blocks.remove(small, 1);
  stats.live_rounded_bytes.remove(small, raw(block.size));
  stats.live_bytes.remove(small, raw(block.requested));
  Arena& arena = *block.extent->arena;
  arena.live -= block.requested;
  if (journal.observed() && !arena.paused) [[unlikely]] {
    journal.hide_block(block);
  }
  if (arena.source == nullptr) backing.detach(block);
  arena.dissolve(&block);
}

void HeapState::collect_deferred(bool wait) {
  if (!capturing()) deferred.collect(wait, [this](Span& block) { complete_free(block); });
}

}  // namespace pagewell
