#include "pages/slots.h"

#include <bit>

namespace pagewell {

// The warm path

std::optional<std::uint16_t> Slots::try_attach_pages(Extent& extent, Bytes offset, Bytes size) noexcept {
  // Host pages that are still mapped here must not tempt a block that could have the device's.
  if (extent.arena->spills) return std::nullopt;
  for (std::uint32_t view = 0; view < extent.views.size(); ++view) {
    if (!ready(extent, view, offset, size)) continue;
    attach(extent, view, offset, size);
    return static_cast<std::uint16_t>(view);
  }
  return std::nullopt;
}

bool Slots::ready(Extent& extent, std::uint32_t view, Bytes offset, Bytes size) noexcept {
  bool all = true;
  begin_search();
  for_each_run(extent, offset, size,
               [&](const Extent& part, SlotRange run) PAGEWELL_LOCKED { all = all && run_ready(part, view, run); });
  return all;
}

bool Slots::run_ready(const Extent& extent, std::uint32_t view, SlotRange range) noexcept {
  if (range.last >= extent.slots.size()) return false;
  const std::vector<Mapping>& mappings = extent.views[view].mappings;
  const Stream stream = stream_of(*extent.arena);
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

void Slots::attach(Extent& extent, std::uint32_t view, Bytes offset, Bytes size) noexcept {
  for_each_run(extent, offset, size, [&](Extent& part, SlotRange run) PAGEWELL_LOCKED {
    for (std::uint32_t index = run.first; index <= run.last; ++index) {
      Slot& slot = part.slots[index];
      ++slot.users;
      if (slot.page != nullptr) continue;
      const Site site{.extent = &part, .view = view, .slot = index};
      idle_->take(*mapping_at(site).page);
      settle(site);
    }
  });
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
  extent.arena->last_free = now;
  for_each_slot(block, [&](Extent& part, std::uint32_t index) PAGEWELL_LOCKED {
    if (part.slots[index].page != nullptr) part.views[block.view].mappings[index].last_use = now;
    remove_user(part, index);
  });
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
  if (slot.state == Slot::State::split) return;
  if (slot.state == Slot::State::saved) count_restored(extent);
  if (slot.state == Slot::State::resident) {
    Page& page = take_page(extent, index);
    page.stream = stream_of(*extent.arena);
    page.last_use = fences_->now();
    if (uses_ != nullptr) page.idle_since = uses_->now();
    idle_->put(page);
  }
  slot.state = Slot::State::empty;
  slot.shared = false;
}

Page& Slots::take_page(Extent& extent, std::uint32_t index) noexcept {
  Page& page = *std::exchange(extent.slots[index].page, nullptr);
  page.state = Page::State::in_transit;
  page.exposed = false;
  page.exile = {};
  page.returned_at = 0;
  count_unbacked(*extent.arena, page.size);
  if (page.tier == Tier::host) stats_->spilled_bytes.remove(raw(page.size));
  return page;
}

void Slots::change_stream(Arena& arena, Stream stream) noexcept {
  journal_->tell_pages(Change::Kind::unmapped, arena);
  arena.stream = stream;
  journal_->tell_pages(Change::Kind::mapped, arena);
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

void Slots::mark_shared(const Span& block) noexcept {
  if (block.extent->arena->source != nullptr) return;
  for_each_slot(block, [](Extent& extent, std::uint32_t index) { extent.slots[index].shared = true; });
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
    if (extent.arena->residence->paused) count_restored(extent);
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

// Splitting

void Slots::prepare_split(Extent& extent, std::uint32_t slot, Bytes small_page) {
  if (extent.fine == nullptr) {
    auto fine = std::make_unique<Extent>();
    fine->arena = extent.arena;
    fine->size = extent.size;
    fine->page_shift = static_cast<unsigned>(std::countr_zero(raw(small_page)));
    fine->serial = extent.serial;  // A backup then has each block in one piece.
    for (const View& view : extent.views) fine->views.push_back({.base = view.base, .mappings = {}});
    extent.fine = std::move(fine);
  }
  reach(extent, slot);
  reach(*extent.fine, extent.pieces_of(slot).last);
}

void Slots::set_state(Extent& extent, SlotRange range, Slot::State state) noexcept {
  for (Slot& slot : std::span{extent.slots}.subspan(range.first, range.last - range.first + 1)) {
    assert(slot.page == nullptr && slot.users == 0);
    slot.state = state;
  }
}

Page& Slots::begin_split(Extent& extent, std::uint32_t slot) noexcept {
  extent.slots[slot].state = Slot::State::split;
  return take_page(extent, slot);
}

void Slots::finish_split(Extent& extent, std::uint32_t slot, std::uint32_t view) noexcept {
  Extent& fine = *extent.fine;
  const Bytes start = extent.page_size() * slot;
  const Bytes end = start + extent.page_size();
  for (const Span* span = extent.first; span != nullptr && span->offset < end; span = span->after) {
    if (!span->live() || span->end() <= start) continue;
    const Bytes from = std::max(span->offset, start);
    hold(fine, fine.slots_under(from, std::min(span->end(), end) - from));
    --extent.slots[slot].users;
  }
  const SlotRange pieces = extent.pieces_of(slot);
  for (std::uint32_t piece = pieces.first; piece <= pieces.last; ++piece) {
    if (fine.views[view].mappings[piece].page == nullptr) continue;
    settle({.extent = &fine, .view = view, .slot = piece});
    if (fine.slots[piece].users == 0) empty(fine, piece);  // Its blocks were freed meanwhile.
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
  if (page.tier == Tier::host && quota_->spill_limit() != 0_B) extent.arena->residence->spilled += page.size;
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

void Slots::count_restored(const Extent& extent) noexcept {
  extent.arena->saved -= extent.page_size();
  stats_->paused_bytes -= extent.page_size();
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
