#include "pages/supplier.h"

#include <limits>

namespace pagewell {
namespace {

constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// While no fence passes, no mapping can go. Past this many they count as a shortage, and a request waits if it may.
constexpr std::size_t most_mappings = 131'072;

}  // namespace

std::size_t Supplier::device_pages_for(const Arena& arena, const Need& need) {
  return arena.spills || need.borrows ? quota_->pages_left(arena.page_size, need.margin) : unlimited;
}

Job Supplier::job_for(Extent& extent, SlotRange slots, const Need& need, std::size_t device_pages) {
  Slots::reach(extent, slots.last);
  std::size_t missing = 0;
  for (std::uint32_t slot = slots.first; slot <= slots.last; ++slot) missing += extent.backed(slot) ? 0 : 1;
  return {.extent = &extent, .slots = slots, .need = need, .on_host = missing - std::min(missing, device_pages)};
}

Span& Supplier::place(Arena& arena, const Need& need) {
  const Bytes size = need.block;
  const std::size_t device_pages = device_pages_for(arena, need);
  std::optional<bool> recurring;
  bool may_add_view = true;
  // Other threads may take the spot while addresses are being reserved, so each reservation starts the search again.
  for (;;) {
    Spot spot = arena.find_spot(size, need.effort == Effort::usual ? arena.candidates_for(size) : unlimited);
    if (!spot) {
      addresses_->add_extent(arena, size);
      continue;
    }
    Extent& extent = *spot.hole->extent;
    Job job = job_for(extent, extent.slots_under(spot.offset, size), need, device_pages);
    if (!recurring) recurring = aliasing_ && planner_->recurs(job);
    ViewChoice choice = planner_->choose_view(job, *recurring);
    if (choice.wants_new && may_add_view && addresses_->may_add_view(extent)) {
      may_add_view = attempt([&]() PAGEWELL_IN_TURN { addresses_->add_view(extent); });  // It can do without.
      continue;
    }
    if (!choice.best) {
      spot = planner_->find_clear_spot(arena, size, need);
      if (!spot) {
        add_extent_past_stale_mappings(arena, need);
        continue;
      }
      job = job_for(*spot.hole->extent, spot.hole->extent->slots_under(spot.offset, size), need, device_pages);
      choice = planner_->choose_view(job, false);
    }
    return place_at(spot, job, choice.best.value());
  }
}

void Supplier::add_extent_past_stale_mappings(Arena& arena, const Need& need) {
  if (need.effort == Effort::usual && table_->mappings() > most_mappings) {
    throw Error{Code::out_of_memory, "its addresses are all in use by unfinished work"};
  }
  addresses_->add_extent(arena, need.block);
}

Span& Supplier::place_at(const Spot& spot, const Job& job, std::uint32_t view) {
  Extent& extent = *job.extent;
  Arena& arena = *extent.arena;
  arena.prepare();
  Span& block = *arena.carve(spot.hole, spot.offset, job.need.block);
  block.view = static_cast<std::uint16_t>(view);
  Slots::hold(extent, job.slots);  // On success, the block takes this over.
  try {
    fill(job, view);
  } catch (...) {
    slots_->let_go(extent, job.slots);
    arena.dissolve(&block);
    throw;
  }
  return block;
}

void Supplier::refill(Extent& extent, std::uint32_t view, SlotRange slots, Fill how) {
  Need need{.caller = {}, .block = extent.page_size() * (slots.last - slots.first + 1)};
  quota_->allow_overdraft(how == Fill::past_the_budget);
  const Finally within_it_again{[this]() PAGEWELL_IN_TURN { quota_->allow_overdraft(false); }};
  try {
    const Job job = job_for(extent, slots, need, unlimited);
    if (!extent.arena->spills && !planner_->plan(job, view).waits) {
      fill(job, view);
      return;
    }
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;  // The room may all be in idle pages.
  }
  need.effort = Effort::waiting;
  const std::size_t device_pages = how == Fill::as_room_allows ? device_pages_for(*extent.arena, need) : unlimited;
  fill(job_for(extent, slots, need, device_pages), view);
}

/// Adds them in the order of the slots that lack one.
void Supplier::pick_missing(const Job& job, const Plan& plan, std::vector<Page*>& pages) {
  const Bytes size = job.extent->page_size();
  if (!job.extent->arena->spills && !job.need.borrows) {
    picker_->pick(job.need, Tier::device, size, plan.missing, pages);
    return;
  }
  // The host's first: if it refuses, the device's held bytes are as they were.
  const std::size_t kept = pages.size();
  const std::size_t on_host = std::min(plan.missing, plan.missing_on_host);
  picker_->pick(job.need, Tier::host, size, on_host, pages);
  try {
    picker_->pick(job.need, Tier::device, size, plan.missing - on_host, pages);
  } catch (const Error& error) {
    // Another process was quicker, or a capture keeps idle pages out of reach.
    if (error.code() != Code::out_of_memory) throw;
    picker_->pick(job.need, Tier::host, size, kept + plan.missing - pages.size(), pages);
  }
  const auto picked = std::span{pages}.subspan(kept);
  std::ranges::rotate(picked, picked.begin() + static_cast<std::ptrdiff_t>(on_host));
}

void Supplier::fill(const Job& job, std::uint32_t view) {
  Extent& extent = *job.extent;
  Plan plan = planner_->plan(job, view);
  std::vector<Page*> taken;
  taken.reserve(plan.pages.size());
  for (Page* page : plan.pages) {
    if (page == nullptr || page->state != Page::State::idle) continue;
    idle_->take(*page);
    taken.push_back(page);
  }
  Slots::begin_transit(extent, job.slots);
  const Finally roll_back_the_rest{[&]() PAGEWELL_IN_TURN {
    Slots::cancel_transit(extent, job.slots);
    table_->give_up(taken);
  }};

  std::size_t next = taken.size();
  pick_missing(job, plan, taken);
  // Making room may have released pages that were in the way.
  std::erase_if(plan.evictions, [](Site site) { return mapping_at(site).page == nullptr; });
  for (Page*& page : plan.pages) {
    if (page != nullptr) continue;
    page = taken[next++];
    if (!aliasing_ && !page->sites.empty()) plan.evictions.push_back(page->sites.front());
  }

  Epoch last_use = 0;
  for (const Site site : plan.evictions) last_use = std::max(last_use, mapping_at(site).last_use);
  for (const Page* page : taken) {
    if (!slots_->in_order(*page, job.need.stream)) last_use = std::max(last_use, page->last_use);
  }
  picker_->await(job.need, last_use);
  table_->unmap(plan.evictions);
  map_missing(plan, {.extent = &extent, .view = view, .slot = job.slots.first});
  slots_->end_transit(extent, view, job.slots);
}

void Supplier::map_missing(const Plan& plan, Site first) {
  const std::span<Page* const> pages{plan.pages};
  const SiteRun run{.first = first, .count = static_cast<std::uint32_t>(pages.size())};
  for (std::uint32_t start = 0; start < run.count;) {
    std::uint32_t end = start;
    while (end < run.count && mapping_at(run[end]).page == nullptr) ++end;
    if (end != start) table_->map(run[start], pages.subspan(start, end - start));
    start = end + 1;
  }
}

}  // namespace pagewell
