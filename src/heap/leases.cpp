// Blocks that another process has mapped. A leased block keeps its slots, so their pages stay where they are.
#include "heap/state.h"

namespace pagewell {
namespace {

Span* owned_block_around(HeapState& heap, Address address) {
  Span* found = heap.owned.find(address);
  if (found != nullptr) return found;
  heap.for_each_arena([&](Arena& arena) {
    for (const Extent& extent : arena.extents()) {
      for (Span* span = extent.first; span != nullptr; span = span->after) {
        if (span->state == Span::State::owned && Range{span->address(), span->size}.contains(address)) found = span;
      }
    }
  });
  return found;
}

}  // namespace

std::optional<Lease> Heap::lease(Address address, std::string holder) {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  Span* const block = owned_block_around(heap, address);
  if (block == nullptr) return std::nullopt;
  Extent& extent = *block->extent;
  if (extent.arena->paused) throw Error{Code::wrong_state, "its region is paused. Resume it first."};

  Lease lease{.id = LeaseId{heap.leases_made + 1},
              .block = describe(*block),
              .serial = block->serial,
              .region = extent.arena->region};
  if (extent.arena->source != nullptr) {
    lease.range = {.start = extent.views.front().base, .size = extent.size};
  } else {
    const auto [first, last] = extent.slots_under(block->offset, block->size);
    for (std::uint32_t slot = first; slot <= last; ++slot) {
      const Page& page = *extent.slots[slot].page;
      if (page.tier == Tier::host) {
        throw Error{Code::wrong_state, "it has spilled to host memory. Make room and call pagewell.unspill() first."};
      }
      lease.pages.push_back(page.handle);
    }
    lease.range = {.start = range_of({&extent, block->view, first}).start,
                   .size = extent.page_size() * lease.pages.size()};
  }
  heap.leases.emplace(lease.id, LeaseRecord{.block = block, .holder = std::move(holder)});
  ++heap.leases_made;
  ++block->leases;
  return lease;
}

void Heap::end_lease(LeaseId id) noexcept {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  const auto ended = heap.leases.extract(id);
  if (!ended) return;
  Span& block = *ended.mapped().block;
  if (--block.leases == 0 && block.state != Span::State::owned) heap.free_after_streams(block);
}

}  // namespace pagewell
