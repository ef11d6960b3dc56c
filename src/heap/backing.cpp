#include "heap/backing.h"

#include "base/error.h"
#include "base/finally.h"
#include "base/mix.h"

namespace pagewell {
namespace {

// Relative costs. A loop would undo an unmapping in every pass, so there any number of mappings is cheaper.
constexpr std::size_t map_cost = 3;
constexpr std::size_t unmap_cost = 2;
constexpr std::size_t wait_cost = 6;
constexpr std::size_t recurring_unmap_cost = 100'000;

// Training loops settle within one or two views, and random loops within a dozen.
constexpr std::size_t most_views = 16;

}  // namespace

/// A block that needs pages.
struct Backing::Job {
  Extent& extent;
  SlotRange slots;
  Bytes size;
  Effort effort;
  std::size_t on_host;  // How many of its new pages the device cannot give.
};

/// What one view would need, to serve a block.
struct Backing::Plan {
  std::vector<Page*> pages;     // For each slot. Null where one is still to be found.
  std::vector<Site> evictions;  // Mappings of other pages that are in the way.
  std::size_t missing = 0;
  std::size_t missing_on_host = 0;  // At most this many of the missing.
  std::size_t to_map = 0;
  Epoch wait_for = 0;  // The last use of any eviction.
};

std::uint32_t Backing::attach(Extent& extent, Bytes offset, Bytes size, Effort effort) {
  const SlotRange slots = extent.slots_under(offset, size);
  if (slots.first == slots.last && extent.backed(slots.first)) {
    Slot& slot = extent.slots[slots.first];
    ++slot.blocks;
    return slot.view;
  }
  // Host pages that are still mapped here must not tempt a block that could have the device's.
  for (std::uint32_t view = 0; view < extent.views.size() && !extent.arena->spills; ++view) {
    if (ready(extent, view, slots)) {
      occupy(extent, view, slots);
      return view;
    }
  }
  return remap(extent, slots, size, effort);
}

bool Backing::ready(Extent& extent, std::uint32_t view, SlotRange slots) {
  if (slots.last >= extent.slots.size()) return false;
  const std::vector<Mapping>& mappings = extent.views[view].mappings;
  pages_->begin_claims();
  for (std::uint32_t slot = slots.first; slot <= slots.last; ++slot) {
    Page* const mapped = mappings[slot].page;
    if (mapped == nullptr) return false;
    if (const Page* const backing = extent.slots[slot].page) {
      if (mapped != backing) return false;
    } else if (mapped->busy || !in_order(*mapped, *extent.arena) || !pages_->claim(*mapped)) {
      return false;
    }
  }
  return true;
}

void Backing::occupy(Extent& extent, std::uint32_t view, SlotRange slots) noexcept {
  for (std::uint32_t index = slots.first; index <= slots.last; ++index) {
    Slot& slot = extent.slots[index];
    ++slot.blocks;
    if (slot.page == nullptr) employ({.extent = &extent, .view = view, .slot = index});
  }
  journal_->flush();
}

void Backing::employ(Site site) noexcept {
  Page& page = *mapping_at(site).page;
  Slot& slot = site.extent->slots[site.slot];
  slot.page = &page;
  slot.view = static_cast<std::uint16_t>(site.view);
  pages_->employ(page, site);
  site.extent->arena->backed += page.size;
}

void Backing::pause(Extent& extent) noexcept {
  for (Slot& slot : extent.slots) pause(*extent.arena, slot);
}

void Backing::pause(Arena& arena, Slot& slot) noexcept {
  if (slot.page == nullptr) return;
  vacate(arena, slot);
  if (std::exchange(slot.paused, true)) return;
  arena.awaited += arena.page_size;
  stats_->paused_bytes += arena.page_size;
}

void Backing::refill(Extent& extent, std::uint32_t view, SlotRange slots) {
  try {
    supply(job_for(extent, slots, 0_B, extent.arena->spills ? Effort::desperate : Effort::usual), view);
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    supply(job_for(extent, slots, 0_B, Effort::desperate), view);  // The room may all be in idle pages.
  }
  for (std::uint32_t slot = slots.first; slot <= slots.last; ++slot) {
    if (!extent.backed(slot)) employ({.extent = &extent, .view = view, .slot = slot});
  }
  journal_->flush();
}

void Backing::unmark_paused(Arena& arena, Slot& slot) noexcept {
  if (!std::exchange(slot.paused, false)) return;
  arena.awaited -= arena.page_size;
  stats_->paused_bytes -= arena.page_size;
}

void Backing::detach(const Span& block) noexcept {
  Extent& extent = *block.extent;
  Arena& arena = *extent.arena;
  const auto [first, last] = extent.slots_under(block.offset, block.size);
  for (std::uint32_t index = first; index <= last; ++index) {
    extent.views[block.view].mappings[index].last_use = arena.users->now();
    Slot& slot = extent.slots[index];
    if (--slot.blocks != 0) continue;
    if (slot.paused) [[unlikely]] {
      if (!arena.pinned) unmark_paused(arena, slot);
      pages_->note_paused();
      if (listener_ != nullptr) listener_->emptied(arena.region, {extent.serial, arena.page_size * index});
    } else if (!arena.pinned) {
      vacate(arena, slot);
    }
  }
}

void Backing::vacate(Arena& arena, Slot& slot) noexcept {
  arena.backed -= slot.page->size;
  pages_->retire(*std::exchange(slot.page, nullptr), {.timeline = arena.users, .epoch = arena.users->now()});
}

void Backing::unpin(Arena& arena) noexcept {
  arena.pinned = false;
  for (Extent& extent : arena.extents()) {
    for (std::size_t index = 0; index < extent.slots.size(); ++index) {
      Slot& slot = extent.slots[index];
      if (slot.blocks == 0) unmark_paused(arena, slot);
      if (slot.page == nullptr) continue;
      // Replays have used these addresses since their blocks were freed.
      for (View& view : extent.views) view.mappings[index].last_use = arena.users->now();
      if (slot.blocks == 0) vacate(arena, slot);
    }
  }
  if (arena.paused) pages_->note_paused();
}

Backing::Job Backing::job_for(Extent& extent, SlotRange slots, Bytes size, Effort effort) {
  std::size_t on_host = 0;
  if (extent.arena->spills) {
    for (std::uint32_t slot = slots.first; slot <= slots.last; ++slot) on_host += extent.backed(slot) ? 0 : 1;
    on_host -= std::min(on_host, pages_->left_on_device(extent.page_size()));
  }
  return {.extent = extent, .slots = slots, .size = size, .effort = effort, .on_host = on_host};
}

/// Leaves the pages that it keeps claimed.
Backing::Plan Backing::plan_for(const Job& job, std::uint32_t view) {
  const auto& [extent, slots, size, effort, on_host] = job;
  Plan plan;
  plan.missing_on_host = on_host;
  const bool cannot_evict = effort == Effort::quiet && !aliasing_;  // It would wait, and there is no other view.
  plan.pages.reserve(slots.last - slots.first + 1);
  pages_->begin_claims();
  for (std::uint32_t slot = slots.first; slot <= slots.last; ++slot) {
    const Mapping& mapping = extent.views[view].mappings[slot];
    Page* page = extent.slots[slot].page;
    if (page == nullptr && mapping.page != nullptr && !mapping.page->busy &&
        (mapping.page->tier == Tier::device || plan.missing_on_host != 0 || cannot_evict) &&
        (effort != Effort::quiet || in_order(*mapping.page, *extent.arena)) && pages_->claim(*mapping.page)) {
      page = mapping.page;
      plan.missing_on_host -= page->tier == Tier::host && plan.missing_on_host != 0 ? 1 : 0;
    }
    plan.pages.push_back(page);
    if (page != nullptr && page == mapping.page) continue;
    ++plan.to_map;
    plan.missing += page == nullptr ? 1 : 0;
    if (mapping.page != nullptr) {
      plan.evictions.push_back({.extent = &extent, .view = view, .slot = slot});
      plan.wait_for = std::max(plan.wait_for, mapping.last_use);
    }
  }
  return plan;
}

/// Whether a block like this one needed remapping here not long ago, as happens in a loop.
bool Backing::recurs(const Extent& extent, SlotRange slots, Bytes size) {
  const std::uint64_t key = mix(mix(raw(size)) + (std::uint64_t{extent.serial} << 32U) + slots.first);
  return std::exchange(recent_remaps_[key % recent_remaps_.size()], key) == key;
}

std::uint32_t Backing::choose_view(const Job& job) {
  Extent& extent = job.extent;
  const SlotRange slots = job.slots;
  if (!aliasing_) return 0;
  const bool recurring = recurs(extent, slots, job.size);
  std::optional<std::uint32_t> best;
  std::size_t best_cost = 0;
  for (std::uint32_t view = 0; view < extent.views.size(); ++view) {
    const Plan plan = plan_for(job, view);
    const bool waits = !extent.arena->users->finished(plan.wait_for);
    if (waits && job.effort == Effort::quiet) continue;
    const std::size_t cost = plan.to_map * map_cost + (waits ? wait_cost : 0) +
                             plan.evictions.size() * (recurring ? recurring_unmap_cost : unmap_cost);
    if (!best || cost < best_cost) {
      best = view;
      best_cost = cost;
    }
  }
  if (!best) return addresses_->add_view(extent);
  const std::size_t new_view_cost = (std::size_t{slots.last} - slots.first + 1) * map_cost;
  if (recurring && new_view_cost < best_cost && extent.views.size() < most_views && addresses_->plentiful()) {
    attempt([&] { best = addresses_->add_view(extent); });
  }
  return *best;
}

std::uint32_t Backing::remap(Extent& extent, SlotRange slots, Bytes size, Effort effort) {
  Arena& arena = *extent.arena;
  if (slots.last >= extent.slots.size()) {
    for (View& view : extent.views) view.mappings.resize(slots.last + 1);
    extent.slots.resize(slots.last + 1);
  }
  if (effort != Effort::quiet && arena.order != nullptr && !arena.order->stream().transient) {
    // Ending the epoch now lets a later eviction find it finished, rather than wait for all that is queued then.
    arena.order->poll();
    arena.order->end(arena.order->now());
  }

  const Job job = job_for(extent, slots, size, effort);
  const std::uint32_t view = choose_view(job);
  supply(job, view);
  occupy(extent, view, slots);
  return view;
}

/// The plan's missing pages.
std::vector<Page*> Backing::gather(const Job& job, const Plan& plan) {
  const auto from = [&](Tier tier, std::size_t count) {
    return pages_->gather(
        {.arena = job.extent.arena, .pages = count, .block = job.size, .effort = job.effort, .tier = tier});
  };
  if (!job.extent.arena->spills) return from(Tier::device, plan.missing);

  // The host's first: if it refuses, the device's held bytes are as they were.
  std::vector<Page*> pages = from(Tier::host, std::min(plan.missing, plan.missing_on_host));
  pages.reserve(plan.missing);
  std::vector<Page*> rest;
  try {
    rest = from(Tier::device, plan.missing - pages.size());
  } catch (const Error& error) {
    // Another process was quicker, or a capture keeps idle pages out of reach.
    if (error.code() != Code::out_of_memory) throw;
    rest = from(Tier::host, plan.missing - pages.size());
  }
  pages.insert(pages.begin(), rest.begin(), rest.end());
  return pages;
}

/// Makes the view ready for the slots.
void Backing::supply(const Job& job, std::uint32_t view) {
  Plan plan = plan_for(job, view);
  std::vector<Page*> touched = gather(job, plan);
  auto gathered = touched.begin();
  const std::size_t planned_evictions = plan.evictions.size();
  for (Page*& page : plan.pages) {
    if (page != nullptr) continue;
    page = *gathered++;
    if (aliasing_ || page->sites.empty()) continue;
    // Its one mapping may be among those in the way already.
    const auto in_the_way = std::span{plan.evictions}.first(planned_evictions);
    if (std::ranges::find(in_the_way, page->sites.front()) == in_the_way.end())
      plan.evictions.push_back(page->sites.front());
  }
  for (const Site site : plan.evictions) touched.push_back(mapping_at(site).page);
  std::ranges::sort(touched);
  touched.erase(std::ranges::unique(touched).begin(), touched.end());

  // Whatever happens, no page is left without an address.
  const Finally tidy{[&] { pages_->release_unmapped(touched); }};
  carry_out(plan, {.extent = &job.extent, .view = view, .slot = job.slots.first});
}

void Backing::carry_out(const Plan& plan, Site first) {
  const Arena& arena = *first.extent->arena;
  pages_->unmap(plan.evictions);

  FenceSet earlier_uses;
  for (const Page* page : plan.pages) {
    if (!page->busy && !in_order(*page, arena)) earlier_uses.add(page->last_use);
  }
  earlier_uses.wait_on_stream(arena.stream);

  const std::span<Page* const> pages{plan.pages};
  const auto site_of = [&](std::uint32_t index) { return Site{first.extent, first.view, first.slot + index}; };
  for (std::uint32_t start = 0; start < pages.size();) {
    std::uint32_t end = start;
    while (end < pages.size() && mapping_at(site_of(end)).page == nullptr) ++end;
    if (end != start) pages_->map(site_of(start), pages.subspan(start, end - start));
    start = end + 1;
  }
}

}  // namespace pagewell
