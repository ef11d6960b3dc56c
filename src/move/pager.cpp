#include "move/pager.h"

#include "pages/slots.h"

namespace pagewell {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The sizes of steps, in large pages. The link rests between two steps out, and a neighbour waits for the first.
constexpr std::uint64_t pages_to_copy_out = 16;
constexpr std::uint64_t pages_to_release = 32;
constexpr std::uint64_t pages_to_bring_in = 8;

bool can_leave(const Page& page, const std::set<const Page*>& leased) {
  return !page.exposed && !leased.contains(&page);
}

}  // namespace

Pager::Pager(HeapLock& lock, Driver& driver, PageTable& table, Reclaimer& reclaimer, Quota& quota, Fences& fences,
             Captures& captures, Stats& stats, Leased leased)
    : lock_{&lock},
      driver_{&driver},
      table_{&table},
      reclaimer_{&reclaimer},
      quota_{&quota},
      fences_{&fences},
      captures_{&captures},
      stats_{&stats},
      leased_{std::move(leased)} {}

Swap& Pager::swap() { return swap_ ? *swap_ : swap_.emplace(*driver_, *captures_); }

// Looking

/// Segments are held and are not pages.
Bytes Pager::count_fixed() {
  const std::set<const Page*> leased = leased_();
  Bytes fixed = quota_->held();
  for (const Page& page : table_->pages()) {
    if (page.tier == Tier::device && can_leave(page, leased)) fixed -= page.size;
  }
  return fixed;
}

Pager::Figures Pager::figures() {
  const Clock::time_point now = Clock::now();
  const Locked locked{*lock_};
  if (now >= fixed_until_) {
    fixed_ = count_fixed();
    fixed_until_ = now + 250ms;
  }
  const Bytes resident = quota_->held() - stats_->paged_out_bytes;
  return {.movable = excess(resident, fixed_),
          .fixed = std::min(resident, fixed_),
          .out = stats_->paged_out_bytes,
          .on_host = stats_->host_held_bytes};
}

Bytes Pager::room() {
  const Locked locked{*lock_};
  const Room room = quota_->room_on_device();
  return std::min(room.budget, room.device);  // The limit counts pages that are out already.
}

Bytes Pager::room_under_caps() {
  const Locked locked{*lock_};
  return quota_->room_under_caps();
}

bool Pager::device_finished() {
  if (!mark_) mark_ = fences_->mark_devices();
  if (!mark_ || !fences_->devices_finished(*mark_)) return false;
  mark_.reset();
  return true;
}

// Giving up what nobody needs

void Pager::drop_copies() noexcept {
  if (swap_) swap_->drop_all_but({});
}

void Pager::drop_freed() {
  if (!arriving_.empty()) return;
  {
    const Locked locked{*lock_};
    const std::uint64_t ended = stats_->allocations - stats_->live_blocks.all.current;
    if (std::exchange(blocks_at_drop_, ended) == ended && stats_->idle_bytes == 0_B &&
        raw(stats_->host_held_bytes) == stats_->spilled_bytes.current) {
      return;
    }
  }
  fixed_until_ = {};
  fences_->note_no_work();
  reclaimer_->release_idle(Tier::device);
  reclaimer_->release_idle(Tier::host);
  std::vector<SlotId> slots;
  {
    const Locked locked{*lock_};
    for (const Page& page : table_->pages()) {
      if (page.absence) slots.push_back(page.absence->slot);
      if (page.state == Page::State::busy) slots.push_back(slot_id(*page.home.extent, page.home.slot));
    }
  }
  std::ranges::sort(slots);
  swap().drop_all_but(slots);
}

// Out

/// Large pages come first, since they cost the fewest calls.
std::vector<Pager::Candidate> Pager::candidates(Tier tier) {
  std::vector<Candidate> found;
  {
    const Locked locked{*lock_};
    fixed_until_ = {};
    const std::set<const Page*> leased = leased_();
    for (Page& page : table_->pages()) {
      if (page.state != Page::State::busy || page.tier != tier || page.absence || !can_leave(page, leased)) continue;
      const Extent& extent = *page.home.extent;
      found.push_back({&page, {slot_id(extent, page.home.slot), range_of(page.home), extent.size}});
    }
  }
  std::ranges::sort(found, {}, [](const Candidate& one) { return std::pair{~raw(one.live.range.size), one.live.id}; });
  return found;
}

void Pager::learn_contents(std::span<const Candidate> all) {
  std::vector<const Page*> unknown;
  std::vector<LivePage> pages;
  for (const auto& [page, live] : all) {
    if (contents_.contains(page)) continue;
    unknown.push_back(page);
    pages.push_back(live);
  }
  if (pages.empty()) return;
  const std::vector<Fingerprint> found = swap().fingerprints(pages);
  for (std::size_t index = 0; index < found.size(); ++index) contents_[unknown[index]] = found[index];
}

bool Pager::page_out(Bytes level, const SwapPlace& place) {
  finish_page_in();
  drop_freed();
  const Bytes movable = figures().movable;
  return movable > level && move_out(Tier::device, level == 0_B ? Room::unbounded : movable - level, place);
}

bool Pager::page_out_host_pages(const SwapPlace& place) {
  finish_page_in();
  drop_freed();
  return move_out(Tier::host, Room::unbounded, place);
}

/// The pages that one step saves leave during the next one's copies.
bool Pager::move_out(Tier tier, Bytes amount, const SwapPlace& place) {
  const std::vector<Candidate> all = candidates(tier);
  learn_contents(all);
  const Bytes large_page = driver_->capabilities().large_page;
  std::vector<Candidate> leaving;
  std::vector<Candidate> changed;
  Bytes covered{};
  for (const Candidate& one : all) {
    if (covered >= amount) break;
    if (!swap().covers(one.live, contents_.at(one.page), place)) {
      changed.push_back(one);
      continue;
    }
    if (leaving.size() < pages_to_release) leaving.push_back(one);
    covered += one.live.range.size;
  }

  std::vector<LivePage> saving;
  std::vector<Fingerprint> contents;
  // While many can leave at once, a neighbour should not wait for a copy.
  const Bytes most = leaving.size() < pages_to_release ? large_page * pages_to_copy_out : 0_B;
  for (Bytes size{}; const Candidate& one : changed) {
    if (size >= std::min(most, excess(amount, covered))) break;
    saving.push_back(one.live);
    contents.push_back(contents_.at(one.page));
    size += one.live.range.size;
  }
  const bool any = !leaving.empty() || !saving.empty();
  const auto leave = [&] { take_away(std::exchange(leaving, {})); };
  if (!saving.empty()) swap().save(saving, contents, place, leave);
  leave();
  return any;
}

void Pager::take_away(std::span<const Candidate> leaving) {
  if (leaving.empty()) return;
  std::vector<Page*> pages;
  const InTurn turn{*lock_};
  for (const auto& [page, live] : leaving) {
    pages.push_back(page);
    page->absence = std::make_unique<Absence>(Absence{.slot = live.id, .extent_size = live.extent_size});
    contents_.erase(page);
    counters_.moved_out += page->size;
  }
  table_->page_out(pages);
}

// In

Bytes Pager::step_in() const { return driver_->capabilities().large_page * pages_to_bring_in; }

bool Pager::page_in(Tier tier) {
  drop_freed();
  std::vector<LivePage> restoring;
  {
    const InTurn turn{*lock_};
    std::vector<Page*> pages;
    for (Page& page : table_->pages()) {
      if (page.absence && !arriving_.contains(&page)) pages.push_back(&page);
    }
    std::ranges::sort(pages, {}, [](const Page* page) { return page->absence->slot; });
    std::size_t count = 0;
    for (Bytes size{}; count < pages.size() && size < step_in(); ++count) {
      size += pages[count]->size;
    }
    pages.resize(table_->page_in(std::span{pages}.first(count), tier));
    for (Page* page : pages) {
      arriving_.insert(page);
      restoring.push_back({page->absence->slot, range_of(page->home), page->absence->extent_size});
    }
  }
  try {
    swap().start_restoring(restoring);
  } catch (...) {
    abandon_arrivals();
    throw;
  }
  if (tier == Tier::host) finish_page_in();
  return !restoring.empty();
}

/// They keep their memory and their absence, so the next step fills them again.
void Pager::abandon_arrivals() noexcept {
  arriving_.clear();
  if (swap_) swap_->abandon_restoring();
}

bool Pager::finish_page_in() {
  try {
    if (!arriving_.empty()) swap().finish_restoring();
  } catch (...) {
    abandon_arrivals();
    throw;
  }
  std::vector<SlotId> on_host;  // Their copies would double what they take of it.
  const Finally drop_their_copies{[&] {
    for (const SlotId slot : on_host) swap().drop(slot);
  }};
  const Locked locked{*lock_};
  on_host.reserve(arriving_.size());
  for (Page* page : std::exchange(arriving_, {})) {
    if (page->tier == Tier::host) on_host.push_back(page->absence->slot);
    page->absence.reset();
    counters_.moved_in += page->size;
  }
  return std::ranges::none_of(table_->pages(), [](const Page& page) { return page.absence != nullptr; });
}

}  // namespace pagewell
