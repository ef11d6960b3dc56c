// What may happen while frees wait: more frees, and after each, one allocation within pages that are in use anyway.
// Anything else finishes them first, so no page is taken, and no figure is read, that they would have changed.
#include "heap/state.h"

namespace pagewell {
namespace {

/// It reads no block's record, and does not stop early, since where it would stop cannot be predicted.
bool holds(Lane& lane, Address address) {
  bool found = false;
  for (Arena* const arena : lane.arenas()) {
    for (const Extent& extent : arena->extents()) {
      for (const View& view : extent.views) found |= raw(address) - raw(view.base) < raw(extent.size);
    }
  }
  return found;
}

bool is_ordinary(const Arena& arena) { return arena.pool == PoolId{} && arena.source == nullptr && !arena.spills; }

/// Whether all the spot's pages are in use, and one view maps them.
bool is_ready(const Spot& spot, Bytes size) {
  if (!spot || spot.new_pages != 0) return false;
  const Extent& extent = *spot.hole->extent;
  const auto [first, last] = extent.slots_under(spot.offset, size);
  return extent.slots[first].view == extent.slots[last].view;
}

void finish_oldest(HeapState& heap) noexcept {
  const Backlog::Entry entry = heap.backlog.pop();
  heap.free(entry.freed);
  if (entry.successor != nullptr) heap.count(*entry.successor);
}

}  // namespace

void StateLock::catch_up() noexcept {
  while (heap_->backlog.any()) finish_oldest(*heap_);
}

bool HeapState::put_off(Address address) noexcept {
  Lane* const lane = latest_lane != nullptr ? &latest_lane->second : nullptr;
  // An observer, and the events that a block on other streams needs, depend on the moment of the free.
  const bool urgent = journal.observed() || deferred.any_uses();
  if (urgent || lane == nullptr || !is_ordinary(lane->small) || !holds(*lane, address)) {
    mutex.catch_up();
    return false;
  }
  backlog.push(address, owned);
  if (backlog.full()) finish_oldest(*this);
  return true;
}

Span* HeapState::place_ahead(Arena& arena, Bytes size, Bytes requested) {
  const bool may_pass = backlog.newest().successor == nullptr && is_ordinary(arena);
  const Spot spot = may_pass ? arena.find_spot(size, arena.candidates_for(size)) : Spot{};
  if (!is_ready(spot, size)) {
    mutex.catch_up();
    return nullptr;
  }
  Span* const block = place_at(arena, spot, size, usual_effort());
  enter(*block, requested);
  backlog.newest().successor = block;
  return block;
}

}  // namespace pagewell
