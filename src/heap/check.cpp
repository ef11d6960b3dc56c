// Recomputes everything that the heap keeps, and compares.
#include <unordered_set>

#include "heap/state.h"

namespace pagewell {
namespace {

void require(bool holds, const char* invariant) {
  if (!holds) throw Error{Code::internal, "a heap invariant is broken: ", invariant};
}

struct Totals {
  std::uint64_t owned_blocks = 0;
  std::uint64_t live_blocks = 0;
  std::size_t mappings = 0;
  std::size_t leases = 0;
  Bytes owned{};
  Bytes live{};
  Bytes live_rounded{};
  Bytes paused{};
  Bytes from_sources{};
  std::unordered_set<const Page*> backing;
};

/// Returns how many blocks touch each slot.
std::vector<std::uint32_t> check_spans(const HeapState& heap, const Extent& extent, std::size_t& holes,
                                       Totals& totals) {
  std::vector<std::uint32_t> blocks(extent.slots.size());
  Bytes at{};
  const Span* before = nullptr;
  for (const Span* span = extent.first; span != nullptr; before = span, span = span->after) {
    require(span->offset == at && span->size > 0_B && span->before == before && span->extent == &extent,
            "spans tile their extent");
    at = span->end();
    if (span->state == Span::State::hole) {
      require(before == nullptr || before->state != Span::State::hole, "holes are joined");
      ++holes;
      continue;
    }
    require(span->view < extent.views.size() && span->requested <= span->size, "a block has a view and room");
    const bool owned = span->state == Span::State::owned;
    require(heap.owned.find(span->address()) == (owned ? span : nullptr), "the table has exactly the owned blocks");
    require(owned || span->on_other_streams || span->leases != 0, "only other streams and leases delay a free");
    totals.leases += span->leases;
    totals.owned_blocks += owned ? 1 : 0;
    totals.owned += owned ? span->size : 0_B;
    ++totals.live_blocks;
    totals.live += span->requested;
    totals.live_rounded += span->size;
    if (extent.arena->source != nullptr) continue;
    const auto [first, last] = extent.slots_under(span->offset, span->size);
    for (std::uint32_t slot = first; slot <= last; ++slot) {
      require(extent.arena->paused
                  ? extent.slots.at(slot).paused
                  : extent.backed(slot) && extent.views[span->view].mappings[slot].page == extent.slots[slot].page,
              "a block's view maps the pages of its slots");
      ++blocks[slot];
    }
  }
  require(at == extent.size, "spans reach the extent's end");
  return blocks;
}

/// Returns the bytes behind the slots.
Bytes check_slots(Extent& extent, const std::vector<std::uint32_t>& blocks, Totals& totals) {
  Bytes backed{};
  for (std::uint32_t index = 0; index < extent.slots.size(); ++index) {
    const Slot& slot = extent.slots[index];
    require(slot.blocks == blocks[index], "a slot counts its blocks");
    require(extent.arena->paused ? slot.page == nullptr : !slot.paused, "a paused arena, and no other, lacks pages");
    require(!slot.paused || slot.blocks > 0 || extent.arena->pinned, "only a needed slot stays paused");
    totals.paused += slot.paused ? extent.page_size() : 0_B;
    if (slot.page == nullptr) continue;
    require(slot.blocks > 0 || extent.arena->pinned, "an empty slot keeps a page only in a pool");
    require(slot.page->busy && totals.backing.insert(slot.page).second, "a page backs one slot");
    require(slot.page->home == Site{&extent, slot.view, index}, "a busy page is shown at its slot");
    require(slot.page->tier == Tier::device || extent.arena->spills, "only a lane for spilling has host pages");
    backed += slot.page->size;
  }
  for (const View& view : extent.views) require(view.mappings.size() == extent.slots.size(), "views cover the slots");
  for_each_mapped_site(extent, [&](Site site) {
    const Page& page = *mapping_at(site).page;
    require(page.size == extent.page_size() && std::ranges::count(page.sites, site) == 1, "a page knows its mappings");
    ++totals.mappings;
  });
  return backed;
}

void check_arena(const HeapState& heap, Arena& arena, Totals& totals) {
  std::size_t holes = 0;
  Bytes backed{};
  const Bytes live_before = totals.live;
  const Bytes paused_before = totals.paused;
  for (Extent& extent : arena.extents()) {
    backed += check_slots(extent, check_spans(heap, extent, holes, totals), totals);
    if (arena.source != nullptr) backed += extent.size;
  }
  require(arena.backed == backed && arena.live == totals.live - live_before &&
              arena.awaited == totals.paused - paused_before,
          "an arena counts its memory");
  require(arena.paused == heap.paused_regions.contains(arena.region), "a region is paused as a whole");
  if (arena.source != nullptr) totals.from_sources += backed;
  const auto pool = heap.pools.find(arena.pool);
  require((pool == heap.pools.end()) == (arena.pool == PoolId{}), "a pool outlasts its arenas");
  require(arena.pinned == (pool != heap.pools.end() && pool->second.references > 0), "references pin a pool");

  Bytes size{};
  for (const Span* hole = arena.holes().best_fit(1_B); hole != nullptr; hole = arena.holes().next(hole)) {
    require(hole->state == Span::State::hole && hole->size >= size && holes-- > 0, "the index has holes, in order");
    size = hole->size;
  }
  require(holes == 0, "the index has every hole");
}

void check_pages(HeapState& heap, const Totals& totals) {
  Bytes held = totals.from_sources;
  Bytes idle{};
  Bytes on_host{};
  Bytes idle_on_host{};
  std::size_t mappings = 0;
  for (const Page& page : heap.pages.pages()) {
    (page.tier == Tier::device ? held : on_host) += page.size;
    if (!page.busy) (page.tier == Tier::device ? idle : idle_on_host) += page.size;
    mappings += page.sites.size();
    require(page.busy == totals.backing.contains(&page), "a busy page backs a slot");
    require(heap.capabilities.aliasing || page.sites.size() <= 1, "only a driver that can alias does");
    require(page.sites.empty() ? page.home == Site{} : std::ranges::count(page.sites, page.home) == 1,
            "a page is shown at one of its mappings");
  }
  Bytes listed{};
  for (const Tier tier : {Tier::device, Tier::host}) {
    heap.pages.for_each_idle(tier, [&](const Page& page) {
      require(!page.busy && page.tier == tier, "idle lists hold idle pages");
      listed += page.size;
    });
  }
  require(on_host == heap.stats.host_held_bytes && raw(on_host - idle_on_host) == heap.stats.spilled_bytes.current,
          "host pages add up");
  require(totals.paused == heap.stats.paused_bytes, "paused bytes add up");
  require(mappings == totals.mappings, "pages and views agree on the mappings");
  require(idle + idle_on_host == listed && idle == heap.stats.idle_bytes, "idle bytes add up");
  require(raw(held) == heap.stats.held_bytes.all.current, "held bytes add up");
}

}  // namespace

void Heap::check() const {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  Totals totals;
  heap.for_each_arena([&](Arena& arena) { check_arena(heap, arena, totals); });
  check_pages(heap, totals);
  require(totals.leases == heap.leases.size(), "blocks count their leases");
  const Stats& stats = heap.stats;
  require(totals.owned_blocks == heap.owned.size() && totals.owned_blocks == stats.owned_blocks.all.current &&
              raw(totals.owned) == stats.owned_bytes.all.current,
          "owned blocks add up");
  require(totals.live_blocks == stats.live_blocks.all.current && raw(totals.live) == stats.live_bytes.all.current &&
              raw(totals.live_rounded) == stats.live_rounded_bytes.all.current,
          "live blocks add up");
}

}  // namespace pagewell
