#include "pages/slots.h"

namespace pagewell {

// The warm path

std::optional<std::uint16_t> Slots::try_attach_pages(Extent& extent, SlotRange range) noexcept {
  // Host pages that are still mapped here must not tempt a block that could have the device's.
  if (extent.arena->spills) return std::nullopt;
  for (std::uint32_t view = 0; view < extent.views.size(); ++view) {
    if (!ready(extent, view, range)) continue;
    attach(extent, view, range);
    return static_cast<std::uint16_t>(view);
  }
  return std::nullopt;
}

bool Slots::ready(const Extent& extent, std::uint32_t view, SlotRange range) noexcept {
  if (range.last >= extent.slots.size()) return false;
  const std::vector<Mapping>& mappings = extent.views[view].mappings;
  const Stream stream = stream_of(*extent.arena);
  begin_search();
  for (std::uint32_t index = range.first; index <= range.last; ++index) {
    Page* const mapped = mappings[index].page;
    const Slot& slot = extent.slots[index];
    if (mapped == nullptr) return false;
    if (mapped == slot.page) continue;
    if (slot.state != Slot::State::empty || mapped->state != Page::State::idle || mapped->tier != Tier::device) {
      return false;
    }
    if (!in_order(*mapped, stream) || !choose(*mapped)) return false;
  }
  return true;
}

void Slots::attach(Extent& extent, std::uint32_t view, SlotRange range) noexcept {
  for (std::uint32_t index = range.first; index <= range.last; ++index) {
    Slot& slot = extent.slots[index];
    ++slot.users;
    if (slot.page != nullptr) continue;
    const Site site{.extent = &extent, .view = view, .slot = index};
    idle_->take(*mapping_at(site).page);
    settle(site);
  }
  journal_->flush();
}

/// The page that is mapped at `site` starts to back its slot.
void Slots::settle(Site site) noexcept {
  Page& page = *mapping_at(site).page;
  Slot& slot = site.extent->slots[site.slot];
  assert(page.state == Page::State::in_transit && slot.page == nullptr);
  page.state = Page::State::busy;
  // A resume fills the page with the contents of another.
  const Arena& arena = *site.extent->arena;
  if (page.scrubbed_for && (page.scrubbed_for != arena.region || arena.residence->paused)) [[unlikely]] {
    page.scrubbed_for.reset();
  }
  slot.page = &page;
  slot.view = static_cast<std::uint16_t>(site.view);
  slot.state = Slot::State::resident;
  count_backed(*site.extent->arena, page.size);
  if (page.tier == Tier::host) stats_->spilled_bytes.add(raw(page.size));
  if (page.home != site) journal_->move(std::exchange(page.home, site), site);
  quota_->note_needed(quota_->held() - stats_->idle_bytes);
}

void Slots::detach(const Span& block) noexcept {
  Extent& extent = *block.extent;
  const Epoch now = fences_->now();
  if (extent.arena->source != nullptr) [[unlikely]] {
    extent.last_use = now;
    return;
  }
  const auto [first, last] = extent.slots_under(block.offset, block.size);
  for (std::uint32_t index = first; index <= last; ++index) {
    Mapping& mapping = extent.views[block.view].mappings[index];
    if (extent.slots[index].page != nullptr) mapping.last_use = now;
    remove_user(extent, index);
  }
}

void Slots::remove_user(Extent& extent, std::uint32_t index) noexcept {
  Slot& slot = extent.slots[index];
  assert(slot.users > 0);
  if (--slot.users != 0) return;
  assert(slot.state != Slot::State::in_transit);
  if (slot.state == Slot::State::saved) [[unlikely]] {
    any_emptied_ = true;
    // Out of host memory, its contents stay in the backup until the region resumes.
    attempt([&]() PAGEWELL_LOCKED { emptied_.emplace_back(extent.arena->region, slot_id(extent, index)); });
  }
  if (!extent.arena->keeps_pages()) empty(extent, index);
}

void Slots::empty(Extent& extent, std::uint32_t index) noexcept {
  Slot& slot = extent.slots[index];
  if (slot.state == Slot::State::saved) count_restored(*extent.arena);
  if (slot.state == Slot::State::resident) {
    Page& page = take_page(extent, index);
    page.stream = stream_of(*extent.arena);
    page.last_use = fences_->now();
    idle_->put(page);
  }
  slot.state = Slot::State::empty;
}

Page& Slots::take_page(Extent& extent, std::uint32_t index) noexcept {
  Page& page = *std::exchange(extent.slots[index].page, nullptr);
  page.state = Page::State::in_transit;
  page.exposed = false;
  count_unbacked(*extent.arena, page.size);
  if (page.tier == Tier::host) stats_->spilled_bytes.remove(raw(page.size));
  return page;
}

// Getting pages

void Slots::reach(Extent& extent, std::uint32_t slot) {
  if (slot < extent.slots.size()) return;
  for (View& view : extent.views) view.mappings.resize(slot + 1);
  extent.slots.resize(slot + 1);
}

void Slots::hold(Extent& extent, SlotRange range) noexcept {
  for (std::uint32_t index = range.first; index <= range.last; ++index) ++extent.slots[index].users;
}

void Slots::let_go(Extent& extent, SlotRange range) noexcept {
  for (std::uint32_t index = range.first; index <= range.last; ++index) remove_user(extent, index);
}

void Slots::begin_transit(Extent& extent, SlotRange range) noexcept {
  for (std::uint32_t index = range.first; index <= range.last; ++index) {
    Slot& slot = extent.slots[index];
    assert(slot.users > 0 && slot.state != Slot::State::in_transit);
    assert(slot.page != nullptr || (slot.state == Slot::State::saved) == extent.arena->residence->paused);
    if (slot.page == nullptr) slot.state = Slot::State::in_transit;
  }
}

void Slots::end_transit(Extent& extent, std::uint32_t view, SlotRange range) noexcept {
  for (std::uint32_t index = range.first; index <= range.last; ++index) {
    if (extent.slots[index].state != Slot::State::in_transit) continue;
    if (extent.arena->residence->paused) count_restored(*extent.arena);
    settle({.extent = &extent, .view = view, .slot = index});
  }
  journal_->flush();
}

void Slots::cancel_transit(Extent& extent, SlotRange range) noexcept {
  for (std::uint32_t index = range.first; index <= range.last; ++index) {
    Slot& slot = extent.slots[index];
    if (slot.state != Slot::State::in_transit) continue;
    slot.state = extent.arena->residence->paused ? Slot::State::saved : Slot::State::empty;
  }
}

// Giving pages up

Page& Slots::save(Extent& extent, std::uint32_t slot) noexcept {
  assert(extent.slots[slot].users > 0 && extent.arena->residence->paused);
  Page& page = take_page(extent, slot);
  page.stream = no_stream;
  page.last_use = 0;
  for (const Site site : page.sites) mapping_at(site).last_use = 0;
  extent.slots[slot].state = Slot::State::saved;
  extent.arena->saved += page.size;
  stats_->paused_bytes += page.size;
  return page;
}

void Slots::empty_unused(Arena& arena) noexcept {
  for (Extent& extent : arena.extents()) {
    for (std::uint32_t index = 0; index < extent.slots.size(); ++index) {
      const Slot& slot = extent.slots[index];
      if (slot.users != 0) continue;
      any_emptied_ = any_emptied_ || slot.state == Slot::State::saved;
      // Graphs have used these addresses since their blocks were freed.
      for (View& view : extent.views) {
        Mapping& mapping = view.mappings[index];
        if (slot.page != nullptr && mapping.page == slot.page) mapping.last_use = fences_->now();
      }
      empty(extent, index);
    }
  }
}

// Counting

void Slots::count_restored(Arena& arena) noexcept {
  arena.saved -= arena.page_size;
  stats_->paused_bytes -= arena.page_size;
}

void Slots::count_backed(Arena& arena, Bytes size) noexcept {
  arena.backed += size;
  if (arena.keeps_pages() || arena.source != nullptr) stats_->pinned_bytes += size;
}

void Slots::count_unbacked(Arena& arena, Bytes size) noexcept {
  arena.backed -= size;
  if (arena.keeps_pages() || arena.source != nullptr) stats_->pinned_bytes -= size;
}

}  // namespace pagewell
