#include "heap/page_pool.h"

#include "base/error.h"

namespace pagewell {
namespace {

/// A heap that spills would fill the device to the last page, and libraries that call the driver themselves cannot
/// spill.
constexpr std::uint64_t large_pages_left_for_others = 12;

}  // namespace

PagePool::PagePool(Driver& driver, Timelines& timelines, Journal& journal, Stats& stats)
    : driver_{&driver},
      capabilities_{driver.capabilities()},
      timelines_{&timelines},
      journal_{&journal},
      stats_{&stats} {
  admit(timelines.whole_device());
}

void PagePool::employ(Page& page, Site site) noexcept {
  unlink(page);
  page.busy = true;
  if (page.tier == Tier::host) stats_->spilled_bytes.add(raw(page.size));
  if (page.home != site) journal_->move(std::exchange(page.home, site), site);
  peak_busy_ = std::max(peak_busy_, held() - stats_->idle_bytes);
}

void PagePool::retire(Page& page, Fence last_use) noexcept {
  IdleList& list = list_of(*last_use.timeline, page.tier, page.size);
  if (page.tier == Tier::device) {
    stats_->idle_bytes += page.size;
  } else if (page.busy) {
    stats_->spilled_bytes.remove(raw(page.size));
  }
  page.busy = page.offered = false;
  page.last_use = last_use;
  page.newer = nullptr;
  page.older = std::exchange(list.newest, &page);
  (page.older != nullptr ? page.older->newer : list.oldest) = &page;
}

void PagePool::unlink(Page& page) noexcept {
  IdleList& list = list_of(*page.last_use.timeline, page.tier, page.size);
  (page.older != nullptr ? page.older->newer : list.oldest) = page.newer;
  (page.newer != nullptr ? page.newer->older : list.newest) = page.older;
  if (page.tier == Tier::device) stats_->idle_bytes -= page.size;
}

/// What the heap may hold before it would rather wait than grow: a 64th over the live peak, and 112 MiB. With `shed`'s
/// tolerance that stays within 2% and 128 MiB. Drivers with tiny pages get headroom to scale.
Bytes PagePool::allowance(Bytes block) const {
  const Bytes peak = std::max(peak_live_, awake() + block);
  const Bytes headroom = capabilities_.small_page < 2_MiB ? capabilities_.large_page * 3 : 112_MiB;
  return peak + peak / 64 + headroom;
}

template <class Suits>
void PagePool::pick(const IdleList& list, std::size_t wanted, std::vector<Page*>& picked, Suits suits) {
  // Oldest first: a page that has just gone idle is the likeliest to be wanted again where it is.
  for (Page* page = list.oldest; page != nullptr && picked.size() < wanted; page = page->newer) {
    if (!suits(*page)) return;  // The later ones went idle later still.
    if (claim(*page)) picked.push_back(page);
  }
}

void PagePool::pick_from_any_stream(const Need& need, std::size_t wanted, std::vector<Page*>& picked) {
  const Bytes size = need.arena->page_size;
  for (const bool finished_only : {true, false}) {
    for (Timeline& timeline : timelines_->all()) {
      if (picked.size() == wanted) return;
      if (timeline.index() >= idle_.size() || list_of(timeline, need.tier, size).oldest == nullptr) continue;
      if (finished_only && need.effort != Effort::quiet) timeline.poll();
      pick(list_of(timeline, need.tier, size), wanted, picked,
           [&](const Page& page) { return !finished_only || page.last_use.passed(); });
    }
    if (need.effort == Effort::quiet) return;
  }
}

std::vector<Page*> PagePool::gather(const Need& need) {
  const Arena& arena = *need.arena;
  const Bytes size = arena.page_size;
  std::vector<Page*> picked;
  picked.reserve(need.pages);

  // The stream's own idle pages cost one mapping each, as new ones would, and nothing has to wait.
  if (capabilities_.aliasing && arena.order != nullptr) {
    pick(list_of(*arena.order, need.tier, size), need.pages, picked, [](const Page&) { return true; });
  }
  if (need.tier == Tier::host) {
    pick_from_any_stream(need, need.pages, picked);
    create_on_host(size, need.pages - picked.size(), picked);
    return picked;
  }
  // Any others cost a wait or an unmapping, now and again when their old place wants them back.
  const Bytes allowed = allowance(need.block);
  Bytes spare = need.effort == Effort::desperate ? 0_B : excess(std::min(allowed, limit.value_or(allowed)), held());
  if (budget_ != nullptr && spare != 0_B && picked.size() < need.pages) spare = std::min(spare, budget_->room());
  pick_from_any_stream(need, need.pages - std::min<std::size_t>(spare / size, need.pages - picked.size()), picked);

  if (const std::size_t missing = need.pages - picked.size(); missing != 0) {
    shed(size * missing, std::max(allowed, peak_busy_), need.effort);
    create(size, missing, picked);
  }
  return picked;
}

void PagePool::make_room(Bytes size, Effort effort) {
  begin_claims();
  shed(size, std::max(allowance(size), peak_busy_), effort);
}

Bytes PagePool::room() const {
  Bytes device = capabilities_.overcommits ? driver_->memory().total : driver_->memory().free;
  if (host_limit != 0_B) device = excess(device, capabilities_.large_page * large_pages_left_for_others);
  if (budget_ != nullptr) device = std::min(device, budget_->room());
  return limit ? std::min(device, excess(*limit, held())) : device;
}

std::size_t PagePool::left_on_device(Bytes size) const {
  // Small blocks are used the most for their size, so the last of the device is theirs.
  const Bytes kept = size == capabilities_.small_page ? 0_B : capabilities_.large_page / 2;
  return excess(room() + stats_->idle_bytes, kept) / size;
}

/// Releases unclaimed idle pages, which are of the wrong size, so that `growth` fits under the limit and about under
/// `ceiling`. Releases none if it cannot fit.
void PagePool::shed(Bytes growth, Bytes ceiling, Effort effort) {
  const Bytes over_limit = limit ? excess(held() + growth, *limit) : 0_B;
  const Bytes over_budget = budget_ != nullptr ? excess(growth, budget_->room()) : 0_B;
  // Without some tolerance, a loop at the ceiling would trade the two sizes back and forth for ever.
  const bool over_ceiling =
      effort != Effort::quiet && held() + growth > ceiling + capabilities_.large_page / 2 && stats_->idle_bytes > 0_B;
  if (over_limit == 0_B && over_budget == 0_B && !over_ceiling && effort != Effort::desperate && host_limit == 0_B)
    return;
  const Bytes required = excess(growth, room());
  const Bytes wanted = std::max({required, over_limit, over_ceiling ? held() + growth - ceiling : 0_B});

  std::vector<Page*> doomed;
  Bytes freed{};
  if (effort != Effort::quiet) {
    for_each_idle(Tier::device, [&](Page& page) {
      if (freed >= wanted || page.claim == claim_) return;
      doomed.push_back(&page);
      freed += page.size;
    });
  }
  if (freed < over_limit) throw Error{Code::out_of_memory, "that would pass this process's limit of ", *limit};
  if (freed < over_budget) throw Error{Code::out_of_memory, budget_->refusal(growth - freed)};
  if (freed < required) throw Error{Code::out_of_memory, "the device is full"};
  release(doomed);
  // An overdrawn budget shows no room, whatever it is owed.
  if (over_budget != 0_B && growth > budget_->room()) shed(growth, ceiling, effort);
}

void PagePool::create(Bytes size, std::size_t count, std::vector<Page*>& picked) {
  std::vector<PageHandle> handles;
  handles.reserve(count);
  charge(size * count);
  try {
    while (handles.size() < count) {
      ++stats_->driver_calls;
      handles.push_back(driver_->create(size));
    }
  } catch (const Error&) {
    refund(size * (count - handles.size()));
    for (const PageHandle handle : handles) {
      ++stats_->driver_calls;
      if (attempt([&] { driver_->release(handle); })) {
        refund(size);
      } else {
        adopt(handle, size);
      }
    }
    throw;
  }
  for (const PageHandle handle : handles) picked.push_back(&adopt(handle, size));
}

void PagePool::create_on_host(Bytes size, std::size_t count, std::vector<Page*>& picked) {
  if (count == 0) return;
  if (stats_->host_held_bytes + size * count > host_limit) {
    throw Error{Code::out_of_memory, "that would pass the limit of ", host_limit,
                " on host memory (PAGEWELL_SPILL_LIMIT)"};
  }
  // After a failure, those already made stay idle: they are slow to make.
  for (; count != 0; --count) {
    ++stats_->driver_calls;
    picked.push_back(&adopt(driver_->create_on_host(size), size, Tier::host));
  }
}

Page& PagePool::adopt(PageHandle handle, Bytes size, Tier tier) {
  Page& page = pages_.emplace_back();
  page.handle = handle;
  page.size = size;
  page.tier = tier;
  page.claim = claim_;
  page.self = std::prev(pages_.end());
  if (tier == Tier::device) {
    count_held(size == capabilities_.small_page, size);
  } else {
    stats_->host_held_bytes += size;
  }
  retire(page, {.timeline = &timelines_->whole_device(), .epoch = 0});
  return page;
}

void PagePool::set_budget(Budget* budget) {
  if (budget == budget_) return;
  if (budget != nullptr && !budget->take(held())) throw Error{Code::out_of_memory, budget->refusal(held())};
  refund(held());
  budget_ = budget;
  note_paused();
}

void PagePool::charge(Bytes size) {
  if (budget_ != nullptr && !budget_->take(size)) throw Error{Code::out_of_memory, budget_->refusal(size)};
}

void PagePool::refund(Bytes size) noexcept {
  if (budget_ != nullptr && size != 0_B) budget_->give(size);
}

void PagePool::count_held(bool small, Bytes size) {
  stats_->held_pieces.add(small, 1);
  stats_->held_bytes.add(small, raw(size));
  stats_->highest_held_bytes = std::max(stats_->highest_held_bytes, held());
}

void PagePool::count_returned(bool small, Bytes size) {
  stats_->held_pieces.remove(small, 1);
  stats_->held_bytes.remove(small, raw(size));
  refund(size);
}

void PagePool::map(Site first, std::span<Page* const> pages) {
  std::vector<PageHandle> handles;
  handles.reserve(pages.size());
  for (Page* page : pages) {
    handles.push_back(page->handle);
    page->sites.reserve(page->sites.size() + 1);
  }
  ++stats_->driver_calls;
  driver_->map(range_of(first).start, first.extent->page_size(), handles);
  stats_->pages_mapped += pages.size();
  Site site = first;
  for (Page* page : pages) {
    mapping_at(site) = {.page = page, .last_use = 0};
    page->sites.push_back(site);
    if (page->home.extent == nullptr) journal_->move(std::exchange(page->home, site), site);
    ++site.slot;
  }
  journal_->flush();
}

void PagePool::unmap(std::vector<Site> sites) {
  FenceSet uses;
  for (const Site site : sites) uses.add({.timeline = site.extent->arena->users, .epoch = mapping_at(site).last_use});
  uses.wait_on_host();

  for_each_run(sites, [&](std::span<Site> run, Range range) {
    ++stats_->driver_calls;
    driver_->unmap(range);
    for (const Site site : run) std::erase(mapping_at(site).page->sites, site);
    for (const Site site : run) {
      Page& page = *std::exchange(mapping_at(site), {}).page;
      if (page.home != site) continue;
      page.home = page.sites.empty() ? Site{} : page.sites.back();
      journal_->move(site, page.home);
    }
    journal_->flush();
  });
}

void PagePool::release_one(Page& page) {
  ++stats_->driver_calls;
  driver_->release(page.handle);
  unlink(page);
  if (page.tier == Tier::device) {
    count_returned(page.size == capabilities_.small_page, page.size);
  } else {
    stats_->host_held_bytes -= page.size;
  }
  pages_.erase(page.self);
}

void PagePool::release(std::span<Page* const> pages) {
  std::vector<Site> sites;
  for (const Page* page : pages) sites.insert(sites.end(), page->sites.begin(), page->sites.end());
  unmap(std::move(sites));
  for (Page* page : pages) release_one(*page);
}

void PagePool::release_unmapped(std::span<Page* const> pages) noexcept {
  for (Page* page : pages) {
    if (page->sites.empty() && page->tier == Tier::device) attempt([&] { release_one(*page); });
  }
}

void PagePool::release_idle(Tier tier) {
  std::vector<Page*> idle;
  for_each_idle(tier, [&](Page& page) { idle.push_back(&page); });
  release(idle);
}

void PagePool::release_offered() {
  std::vector<Page*> offered;
  for_each_idle(Tier::device, [&](Page& page) {
    if (!page.offered) return;
    for (const Site site : page.sites) mapping_at(site).last_use = 0;
    offered.push_back(&page);
  });
  release(offered);
}

std::vector<Range> PagePool::mapped_ranges() const {
  std::vector<Site> sites;
  for (const Page& page : pages_) sites.insert(sites.end(), page.sites.begin(), page.sites.end());
  std::vector<Range> ranges;
  for_each_run(sites, [&](std::span<Site> /*run*/, Range range) { ranges.push_back(range); });
  return ranges;
}

}  // namespace pagewell
