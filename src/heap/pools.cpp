// Private pools: references, segments from their own sources, and checkpoints.
#include <limits>

#include "base/finally.h"
#include "heap/state.h"

namespace pagewell {
namespace {

/// PyTorch's own segment sizes, which custom allocators are used to: 2 MiB, 20 MiB, or the block's.
constexpr std::uint64_t shared_segment_pages = 10;

Bytes segment_size_for(const Arena& arena, Bytes size, Bytes page) {
  const Bytes shared = page * shared_segment_pages;
  return !arena.small && memory_of(arena.region) == Memory::paged && size < shared / 2 ? shared : round_up(size, page);
}

struct Location {
  Extent* extent = nullptr;
  std::uint32_t view = 0;
  Bytes offset{};
};

/// Finds `range` among the arena's addresses.
Location locate(Arena& arena, Range range) {
  for (Extent& extent : arena.extents()) {
    for (std::uint32_t view = 0; view < extent.views.size(); ++view) {
      const Range whole{.start = extent.views[view].base, .size = extent.size};
      if (whole.contains(range.start) && range.size <= whole.end() - range.start) {
        return {.extent = &extent, .view = view, .offset = range.start - whole.start};
      }
    }
  }
  return {};
}

/// The span that covers `offset`, looking from `start` on.
Span* span_covering(Span* start, Bytes offset) {
  while (start->end() <= offset) start = start->after;
  return start;
}

bool has_memory(HeapState& heap, const Location& at, Bytes size) {
  return at.extent->arena->source != nullptr ||
         heap.backing.ready(*at.extent, at.view, at.extent->slots_under(at.offset, size));
}

bool is_pinned(const Location& at, Bytes size) {
  const Extent& extent = *at.extent;
  if (extent.arena->source != nullptr) return true;
  const SlotRange slots = extent.slots_under(at.offset, size);
  for (std::uint32_t slot = slots.first; slot <= slots.last; ++slot) {
    if (!extent.backed(slot) || extent.views[at.view].mappings[slot].page != extent.slots[slot].page) return false;
  }
  return true;
}

/// `has_memory` holds, and `hole` covers the block.
Span& place_exactly(HeapState& heap, const Location& at, Span* hole, Bytes size, Bytes requested) {
  Arena& arena = *at.extent->arena;
  arena.prepare();
  heap.owned.prepare();
  if (arena.source == nullptr) heap.backing.occupy(*at.extent, at.view, at.extent->slots_under(at.offset, size));
  Span& block = *arena.carve(hole, at.offset, size);
  block.view = static_cast<std::uint16_t>(at.view);
  heap.hand_out(block, requested);
  return block;
}

std::vector<Span*> blocks_of(HeapState& heap, PoolId id) {
  std::vector<Span*> blocks;
  heap.for_each_arena_of(id, [&](Arena& arena) {
    for (const Extent& extent : arena.extents()) {
      for (Span* span = extent.first; span != nullptr; span = span->after) {
        if (span->state != Span::State::hole) blocks.push_back(span);
      }
    }
  });
  std::ranges::sort(blocks, {}, &Span::address);
  return blocks;
}

}  // namespace

Pool& HeapState::referenced_pool(PoolId id) {
  const auto found = pools.find(id);
  if (found == pools.end() || found->second.references == 0) {
    throw Error{Code::invalid_argument,
                "memory pool (",
                id.first,
                ", ",
                id.second,
                ") does not exist on ",
                driver->name(),
                ". Keep the graph or pool alive while it is used."};
  }
  return found->second;
}

void Heap::acquire_pool(PoolId id, std::shared_ptr<SegmentSource> source) {
  if (id == PoolId{}) throw Error{Code::invalid_argument, "pool (0, 0) is the general heap. Use another number."};
  const std::scoped_lock lock{state_->mutex};
  Pool& pool = state_->pools.try_emplace(id, Pool{.source = std::move(source)}).first->second;
  if (pool.references++ == 0) state_->for_each_arena_of(id, [](Arena& arena) { arena.pinned = true; });
}

void Heap::release_pool(PoolId id) {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  Pool& pool = heap.referenced_pool(id);
  if (--pool.references > 0) return;
  pool.lent = false;
  heap.latest_lane = nullptr;
  bool used = false;
  heap.for_each_arena_of(id, [&](Arena& arena) {
    heap.backing.unpin(arena);
    used = true;
  });
  if (!used) heap.pools.erase(id);
}

int Heap::pool_references(PoolId id) const {
  const std::scoped_lock lock{state_->mutex};
  const auto found = state_->pools.find(id);
  return found == state_->pools.end() ? 0 : found->second.references;
}

void Heap::lend_pool(PoolId id, bool lend) {
  const std::scoped_lock lock{state_->mutex};
  state_->referenced_pool(id).lent = lend;
}

void Heap::keep_segments_whole(PoolId id) {
  const std::scoped_lock lock{state_->mutex};
  state_->referenced_pool(id).whole_segments = true;
}

bool HeapState::keeps_segments_whole(const Arena& arena) const {
  if (arena.region != RegionId{}) return memory_of(arena.region) == Memory::transferable;
  return arena.source != nullptr && pools.at(arena.pool).whole_segments;
}

Span* HeapState::place_in_source(Arena& arena, Bytes size, Effort effort) {
  const bool whole = keeps_segments_whole(arena);
  Span* hole = arena.holes().best_fit(size);
  if (whole) {
    while (hole != nullptr && !hole->extent->empty()) hole = arena.holes().next(hole);
    if (hole != nullptr && hole->size > size + capabilities.small_page * shared_segment_pages) hole = nullptr;
  }
  if (hole == nullptr) {
    const Bytes length = segment_size_for(arena, size, capabilities.small_page);
    if (!arena.pinned && effort != Effort::quiet) return_empty_segments(arena);
    pages.make_room(length, effort);
    pages.charge(length);
    Range segment{.start = {}, .size = length};
    const Finally unless_obtained{[&] { pages.refund(segment.start == Address{} ? length : 0_B); }};
    segment.start = arena.source->allocate(length, arena.stream);
    if (segment.start == Address{}) throw Error{Code::out_of_memory, "the pool's own allocator refused ", length};
    hole = arena.add_extent(segment, addresses.next_serial()).first;
    arena.backed += length;
    pages.count_held(arena.small, length);
    journal.tell(Change::Kind::source_obtained, segment, arena);
  }
  return place_at(arena, {.hole = hole, .offset = hole->offset}, whole ? hole->size : size, effort);
}

/// Segments that fitted no request would otherwise pile up.
void HeapState::return_empty_segments(Arena& arena) {
  std::vector<Extent*> empty;
  for (Extent& extent : arena.extents()) {
    if (extent.empty()) empty.push_back(&extent);
  }
  if (!empty.empty()) timelines.wait_for_device();
  for (Extent* extent : empty) return_segment(*extent);
}

void HeapState::return_segment(Extent& extent) {
  Arena& arena = *extent.arena;
  const Range segment{.start = extent.views.front().base, .size = extent.size};
  journal.tell(Change::Kind::source_returned, segment, arena);
  arena.remove_extent(extent);
  arena.backed -= segment.size;
  pages.count_returned(arena.small, segment.size);
  arena.source->free(segment);
}

Span* HeapState::borrow(const Request& request, Bytes size) {
  if (request.pool != PoolId{} || request.region != RegionId{}) return nullptr;
  for (const auto& [id, pool] : pools) {
    const auto lane = lanes.find({.pool = id, .stream = request.stream.handle, .transient = request.stream.transient});
    if (!pool.lent || lane == lanes.end()) continue;
    for (Arena* arena : lane->second.arenas()) {
      const Spot spot = arena->find_spot(size, std::numeric_limits<std::size_t>::max());
      if (!spot || spot.new_pages != 0) continue;
      const bool whole = keeps_segments_whole(*arena);
      if (whole && !spot.hole->extent->empty()) continue;
      return place_at(*arena, spot, whole ? spot.hole->size : size, usual_effort());
    }
  }
  return nullptr;
}

std::vector<Block> Heap::pool_blocks(PoolId id) const {
  const std::scoped_lock lock{state_->mutex};
  std::vector<Block> blocks;
  for (const Span* span : blocks_of(*state_, id)) {
    if (span->state == Span::State::owned) blocks.push_back(describe(*span));
  }
  return blocks;
}

std::vector<Address> Heap::restore_pool(PoolId id, std::span<const Block> blocks) {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  heap.referenced_pool(id);
  if (heap.timelines.capturing()) {
    throw Error{Code::wrong_state, "cannot restore a memory pool during a graph capture. End the capture first."};
  }

  std::vector<std::pair<Location, Block>> wanted;
  for (const Block& block : blocks) {
    Location at;
    heap.for_each_arena_of(id, [&](Arena& arena) {
      if (at.extent == nullptr) at = locate(arena, {.start = block.address, .size = block.size});
    });
    if (at.extent != nullptr && at.extent->arena->paused) {
      throw Error{Code::wrong_state, "cannot restore a memory pool in a paused region. Resume it first."};
    }
    if (at.extent == nullptr || block.size == 0_B || !is_pinned(at, block.size)) {
      throw Error{Code::invalid_argument, "the pool no longer has the checkpoint's block at ", block.address,
                  ". It is unchanged. Restore only checkpoints taken since it was last released."};
    }
    wanted.emplace_back(at, block);
  }
  std::ranges::sort(wanted, {}, [](const auto& one) { return std::pair{one.first.extent->serial, one.first.offset}; });
  const auto overlapping = std::ranges::adjacent_find(wanted, [](const auto& lower, const auto& upper) {
    return lower.first.extent == upper.first.extent && lower.first.offset + lower.second.size > upper.first.offset;
  });
  if (overlapping != wanted.end()) {
    throw Error{Code::invalid_argument, "the checkpoint's blocks overlap at ", overlapping->second.address,
                ". The pool is unchanged. Restore one checkpoint, as it was taken."};
  }

  // Other streams must be done with the blocks before any is freed, since there is no going back.
  const std::vector<Span*> present = blocks_of(heap, id);
  for (Span* span : present) {
    if (span->leases != 0) {
      throw Error{Code::wrong_state, "cannot restore a memory pool while another process maps its block at ",
                  span->address(), ". The pool is unchanged. Share a copy of the tensor instead."};
    }
    if (span->on_other_streams) heap.deferred.wait_for(*span);
  }
  std::vector<Address> freed;
  freed.reserve(present.size());
  for (Span* span : present) {
    if (span->on_other_streams) heap.deferred.forget(*span);
    if (span->state == Span::State::owned) {
      heap.owned.take(freed.emplace_back(span->address()));
      heap.take_back(*span);
    } else {
      heap.complete_free(*span);
    }
  }

  Span* previous = nullptr;
  for (const auto& [at, block] : wanted) {
    Span* const start = previous != nullptr && previous->extent == at.extent ? previous : at.extent->first;
    previous = &place_exactly(heap, at, span_covering(start, at.offset), block.size, block.requested);
  }
  return freed;
}

Address Heap::allocate_at(const Request& request, Address address) {
  if (request.size == 0_B) return {};
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  heap.collect_deferred(false);
  const Bytes alignment = heap.capabilities.alignment;
  if (request.size <= heap.device_total) {
    const Bytes size = heap.capabilities.block_size(request.size);
    for (Arena* arena : heap.lane_for(request).arenas()) {
      const Location at = locate(*arena, {.start = address, .size = size});
      if (at.extent == nullptr || at.offset % alignment != 0_B) continue;
      Span* const hole = span_covering(at.extent->first, at.offset);
      if (hole->state == Span::State::hole && at.offset + size <= hole->end() && has_memory(heap, at, size)) {
        return place_exactly(heap, at, hole, size, request.size).address();
      }
    }
  }
  throw Error{Code::invalid_argument,
              "cannot allocate ",
              request.size,
              " at ",
              address,
              ": those addresses are not free memory of this stream and pool. Use an address that it freed."};
}

}  // namespace pagewell
