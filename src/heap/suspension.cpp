#include "heap/suspension.h"

#include "base/finally.h"
#include "heap/state.h"

namespace pagewell {
namespace {

/// Pages mapped before their copies start. The first batch is the only one that the link waits for.
constexpr std::uint32_t refill_batch = 8;

template <class Visit>
void for_each_arena_in(HeapState& heap, RegionId region, Visit visit) {
  heap.for_each_arena([&](Arena& arena) {
    if (arena.region == region) visit(arena);
  });
}

template <class Visit>
void for_each_extent_in(HeapState& heap, RegionId region, Visit visit) {
  // Those that can make do with host pages come last.
  for (const bool spills : {false, true}) {
    for_each_arena_in(heap, region, [&](Arena& arena) {
      if (arena.spills == spills) std::ranges::for_each(arena.extents(), visit);
    });
  }
}

template <class Visit>
void for_each_observed_block(const HeapState& heap, Arena& arena, Visit visit) {
  if (!heap.journal.observed()) return;
  for (const Extent& extent : arena.extents()) {
    for (const Span* span = extent.first; span != nullptr; span = span->after) {
      if (span->state != Span::State::hole) visit(*span);
    }
  }
}

void tell_free_requested(const HeapState& heap, const Span& block) {
  heap.journal.tell(Change::Kind::free_requested, {block.address(), block.requested}, *block.extent->arena);
}

void hide_blocks(const HeapState& heap, Arena& arena) {
  for_each_observed_block(heap, arena, [&](const Span& block) {
    if (block.state == Span::State::owned) tell_free_requested(heap, block);
    heap.journal.hide_block(block);
  });
}

void show_blocks(const HeapState& heap, Arena& arena) {
  for_each_observed_block(heap, arena, [&](const Span& block) {
    heap.journal.show_block(block);
    if (block.state == Span::State::awaiting_streams) tell_free_requested(heap, block);
  });
}

SlotId slot_id(const Extent& extent, std::uint32_t slot) {
  return {.extent = extent.serial, .offset = extent.page_size() * slot};
}

LivePage live_page(const Extent& extent, std::uint32_t slot) {
  return {.id = slot_id(extent, slot), .range = range_of(extent.slots[slot].page->home), .extent_size = extent.size};
}

/// An arena with a stranded slot stays paused by itself, so that nothing looks for that slot's page.
bool is_stranded(const HeapState& heap, const Arena& arena) {
  return arena.paused && !heap.paused_regions.contains(arena.region);
}

PageCopy copy_from(HeapState& heap, Address host) {
  return [&copier = heap.driver->copier(), host](Range page) {
    copier.copy_from_host(page, host);
    copier.finish();
  };
}

void unspill_arena(HeapState& heap, Arena& arena, Address buffer) {
  const PageCopy save = [&copier = heap.driver->copier(), buffer](Range page) {
    copier.copy_to_host(buffer, page);
    copier.finish();
  };
  // Taken now, since a stranded slot's contents must not be lost for want of somewhere to keep them.
  auto refuge = decltype(heap.stranded){{SlotId{}, {}}}.extract(SlotId{});
  refuge.mapped().reserve(raw(arena.page_size));
  // The history has no way to say that a page changed under a block, so the blocks leave it for the moment.
  arena.paused = true;
  hide_blocks(heap, arena);
  const Finally show{[&] {
    if (arena.awaited != 0_B) return;
    show_blocks(heap, arena);
    arena.paused = false;
  }};
  for (Extent& extent : arena.extents()) {
    for (std::uint32_t slot = 0; slot < extent.slots.size(); ++slot) {
      if (!extent.backed(slot) || extent.slots[slot].page->tier != Tier::host) continue;
      try {
        if (!heap.backing.unspill(extent, slot, save, copy_from(heap, buffer))) return;
      } catch (...) {
        if (!extent.slots[slot].paused) throw;
        const std::span contents{static_cast<const std::byte*>(to_pointer(buffer)), raw(arena.page_size)};
        refuge.key() = slot_id(extent, slot);
        refuge.mapped().assign(contents.begin(), contents.end());
        heap.stranded.insert(std::move(refuge));
        throw;
      }
    }
  }
}

}  // namespace

Suspension::Suspension(Heap& heap) : heap_{heap.state_.get()}, lock_{heap_->mutex} {}

Suspension::~Suspension() {
  if (lock_) heap_->pages.note_paused();
}

void Suspension::listen(PauseListener* listener) { heap_->backing.listen(listener); }

bool Suspension::capturing() const { return heap_->timelines.capturing(); }

void Suspension::quiesce() {
  heap_->collect_deferred(true);
  heap_->timelines.wait_for_device();
}

std::vector<LivePage> Suspension::live_pages(RegionId region) const {
  std::vector<LivePage> pages;
  for_each_extent_in(*heap_, region, [&](const Extent& extent) {
    for (std::uint32_t slot = 0; slot < extent.slots.size(); ++slot) {
      if (extent.backed(slot) && extent.slots[slot].blocks > 0) pages.push_back(live_page(extent, slot));
    }
  });
  std::ranges::sort(pages, {}, &LivePage::id);
  return pages;
}

std::optional<std::pair<RegionId, SlotId>> Suspension::locate(Address address) const {
  std::optional<std::pair<RegionId, SlotId>> found;
  heap_->for_each_arena([&](Arena& arena) {
    for (const Extent& extent : arena.extents()) {
      for (const View& view : extent.views) {
        if (Range{view.base, extent.size}.contains(address))
          found = {arena.region, {extent.serial, address - view.base}};
      }
    }
  });
  return found;
}

void Suspension::prepare_pause(RegionId region) {
  if (heap_->paused_regions.contains(region)) return;
  for_each_arena_in(*heap_, region, [&](const Arena& arena) {
    if (is_stranded(*heap_, arena)) throw Error{Code::wrong_state, "an unspill failed, and must succeed first"};
  });
  std::set<std::string> holders;
  for (const auto& [id, lease] : heap_->leases) {
    if (lease.block->extent->arena->region == region) holders.insert(lease.holder);
  }
  if (!holders.empty()) {
    std::string names;
    for (const std::string& holder : holders) names += (names.empty() ? "" : ", ") + holder;
    throw Error{Code::wrong_state, "its pages are mapped by ", names, ", whose tensors must be dropped first"};
  }
  for_each_extent_in(*heap_, region, [](Extent& extent) {
    extent.paused_sites.clear();
    for_each_mapped_site(extent, [&](Site site) {
      if (mapping_at(site).page == extent.slots[site.slot].page) extent.paused_sites.push_back(site);
    });
  });
  prepared_.push_back(std::set{region}.extract(region));
}

void Suspension::pause(RegionId region) noexcept {
  for (auto& node : prepared_) {
    if (node && node.value() == region) heap_->paused_regions.insert(std::move(node));
  }
  heap_->latest_lane = nullptr;
  for_each_arena_in(*heap_, region, [&](Arena& arena) {
    if (!std::exchange(arena.paused, true)) hide_blocks(*heap_, arena);
    for (Extent& extent : arena.extents()) heap_->backing.pause(extent);
  });
}

void Suspension::release_idle() noexcept {
  const auto release = [this] {
    heap_->pages.release_idle();
    heap_->pages.release_idle(Tier::host);
  };
  attempt_twice(release);
  heap_->pages.forget_peaks();
}

Bytes Suspension::room_needed(std::span<const RegionId> regions) const {
  Bytes needed{};
  for (const RegionId region : regions) {
    for_each_arena_in(*heap_, region, [&](const Arena& arena) { needed += arena.spills ? 0_B : arena.awaited; });
  }
  return needed;
}

void Suspension::require_room(std::span<const RegionId> regions) const {
  const Bytes needed = room_needed(regions);
  if (needed == 0_B) return;
  const Bytes idle = heap_->stats.idle_bytes;
  Budget* const budget = heap_->pages.budget();
  if (budget != nullptr) budget->recall(needed, idle);
  Bytes room = heap_->pages.room() + idle;
  if (needed > room && budget != nullptr && budget->ask_neighbours(needed - idle)) room = heap_->pages.room() + idle;
  if (needed <= room) return;
  if (budget != nullptr && needed > budget->room() + idle) {
    throw Error{Code::out_of_memory,
                concat("it needs ", needed, " on ", heap_->driver->name(), ", but ", budget->refusal(needed - idle))};
  }
  const std::optional<Bytes> limit = heap_->pages.limit;
  const bool limited = limit && Bytes{heap_->stats.held_bytes.all.current} - idle + needed > *limit;
  throw Error{Code::out_of_memory,
              "it needs ",
              needed,
              " on ",
              heap_->driver->name(),
              ", and ",
              limited ? concat("this process's limit of ", *limit) : "the device",
              " leaves ",
              room};
}

void Suspension::refill(RegionId region, const std::function<void(std::span<const LivePage>)>& arrived) {
  std::vector<LivePage> batch;
  for_each_extent_in(*heap_, region, [&](Extent& extent) {
    if (!extent.arena->paused) return;
    std::erase_if(extent.paused_sites, [&](Site site) { return !extent.slots[site.slot].paused; });
    for_each_run(extent.paused_sites, [&](std::span<Site> run, Range /*range*/) {
      const std::uint32_t end = run.back().slot + 1;
      for (std::uint32_t first = run.front().slot; first < end; first += refill_batch) {
        const SlotRange slots{.first = first, .last = std::min(end, first + refill_batch) - 1};
        const std::uint32_t view = run.front().view;
        heap_->backing.refill(extent, view, slots);
        batch.clear();
        for (std::uint32_t slot = slots.first; slot <= slots.last; ++slot) {
          const Slot& filled = extent.slots[slot];
          if (filled.blocks > 0 && filled.page->home.view == view) batch.push_back(live_page(extent, slot));
        }
        arrived(batch);
      }
    });
  });
}

bool Suspension::has_spilled() const { return heap_->stats.spilled_bytes.current != 0 || !heap_->stranded.empty(); }

Bytes Suspension::unspill(Address buffer) {
  heap_->timelines.wait_for_peers();
  try {
    rescue_stranded();
    for (const bool small : {true, false}) {
      heap_->for_each_arena([&](Arena& arena) {
        if (arena.spills && !arena.paused && arena.small == small) unspill_arena(*heap_, arena, buffer);
      });
    }
  } catch (const Error& error) {
    if (attempt([this] { rescue_stranded(); })) throw;
    throw Error{error.code(), error.what(),
                ". One page's contents wait in host memory. Use no tensor that had spilled until an unspill succeeds."};
  }
  return Bytes{heap_->stats.spilled_bytes.current};
}

void Suspension::rescue_stranded() {
  if (heap_->stranded.empty()) return;
  heap_->for_each_arena([&](Arena& arena) {
    if (!is_stranded(*heap_, arena)) return;
    for (Extent& extent : arena.extents()) {
      for (std::uint32_t slot = 0; slot < extent.slots.size(); ++slot) {
        if (!extent.slots[slot].paused) continue;
        const Address contents = pagewell::to_address(heap_->stranded.at(slot_id(extent, slot)).data());
        heap_->backing.rescue(extent, slot, copy_from(*heap_, contents));
      }
      extent.paused_sites.clear();
    }
    show_blocks(*heap_, arena);
    arena.paused = false;
  });
  heap_->stranded.clear();
}

void Suspension::undo_refill(RegionId region) noexcept {
  for_each_extent_in(*heap_, region, [&](Extent& extent) {
    if (extent.arena->paused) heap_->backing.pause(extent);
  });
}

void Suspension::resume(RegionId region) noexcept {
  heap_->paused_regions.erase(region);
  for_each_arena_in(*heap_, region, [&](Arena& arena) {
    if (!arena.paused) return;
    for (Extent& extent : arena.extents()) {
      extent.paused_sites.clear();
      for (Slot& slot : extent.slots) heap_->backing.unmark_paused(arena, slot);
    }
    show_blocks(*heap_, arena);
    arena.paused = false;
  });
  heap_->pages.note_live();
}

}  // namespace pagewell
