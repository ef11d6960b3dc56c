#include "move/balancer.h"

#include <cstdio>

#include "base/finally.h"
#include "move/standstill.h"

namespace pagewell {
namespace {

using namespace std::chrono_literals;

constexpr auto patience = 2s;
/// Looking at uses that lead to nothing may take a twentieth of the time, and that much of a second at once.
constexpr int rest_per_look = 20;
constexpr auto most_credit = 1s;
constexpr unsigned most_shortages_between_looks = 64;
constexpr std::size_t most_watched = 65'536;
constexpr auto shortest_window = 1s;
constexpr auto longest_window = 64s;

}  // namespace

Balancer::Balancer(HeapLock& lock, Driver& driver, Lanes& lanes, IdlePages& idle, Slots& slots, Mover& mover,
                   Relocator& relocator, HostCopies& copies, Quota& quota, Fences& fences, Captures& captures,
                   Stats& stats, Barrier& barrier)
    : lock_{&lock},
      driver_{&driver},
      capabilities_{driver.capabilities()},
      lanes_{&lanes},
      idle_{&idle},
      slots_{&slots},
      mover_{&mover},
      relocator_{&relocator},
      copies_{&copies},
      quota_{&quota},
      fences_{&fences},
      captures_{&captures},
      stats_{&stats},
      barrier_{&barrier},
      tiering_{capabilities_.small_page} {}

void Balancer::follow_uses() {
  uses_ = driver_->uses();
  // Loading a kernel later would wait for those that are running.
  if (uses_ != nullptr) attempt([this] { driver_->copier().prepare(); });
  const Locked locked{*lock_};
  slots_->date_by(uses_);
}

UseTable::Time Balancer::time() const {
  const UseTable* const uses = uses_;
  return uses != nullptr ? uses->now() : 0;
}

Bytes Balancer::spilled() {
  const Locked locked{*lock_};
  return Bytes{stats_->spilled_bytes.current};
}

// The occasions

bool Balancer::make_room(Tiering::Shortage shortage) {
  shortage.may_evict = shortage.may_evict && uses_ != nullptr;
  if (shortage.may_evict && shortage.may_spill) {
    const Locked locked{*lock_};
    if (stats_->spilled_bytes.current == 0) shortages_to_skip_ = shortages_between_looks_ = 0;
    if (shortages_to_skip_ != 0) {
      --shortages_to_skip_;
      return false;
    }
  }
  const auto choose = [&](Tiering::Pages pages, Bytes /*room*/)
                          PAGEWELL_LOCKED { return tiering_.for_shortage(pages, shortage, time()); };
  const bool done = run({.choose = choose, .required = true, .only_splits = !shortage.may_evict}) == Result::done;
  const Locked locked{*lock_};
  shortages_between_looks_ = done ? 0 : std::min(shortages_between_looks_ * 2 + 1, most_shortages_between_looks);
  shortages_to_skip_ = shortages_between_looks_ / 2;
  return done;
}

void Balancer::compact() {
  const auto choose = [this](Tiering::Pages pages, Bytes /*room*/)
                          PAGEWELL_LOCKED { return tiering_.for_neighbour(pages); };
  run({.choose = choose, .only_splits = true});
}

void Balancer::note_spill(Range block) {
  UseTable* const uses = uses_;
  if (uses == nullptr) return;
  const Locked locked{*lock_};
  if (watched_.size() >= most_watched) return;  // Pages cannot move, or a survey would have pruned them.
  if (attempt([&]() PAGEWELL_LOCKED { watched_.push_back(block); })) uses->set_watched(block, true);
}

void Balancer::note_use() {
  const Clock::time_point start = Clock::now();
  if (uses_ == nullptr || start + most_credit < uses_paid_until_.load()) return;
  const UseTable::Time now = time();
  const bool tiled = uses_.load()->is_tiled(now);
  const auto choose = [&](Tiering::Pages pages, Bytes room) PAGEWELL_LOCKED {
    tiering_.learn(pages, time());
    if (tiled) {
      if (Moves moves = tiering_.for_tiles(pages, room + stats_->idle_bytes, now); moves.any()) return moves;
    }
    return tiering_.for_uses(pages, vacancies(room), uses_seen_, time());
  };
  const Result result = run({.choose = choose});
  if (result != Result::done) {
    uses_paid_until_ = std::max(uses_paid_until_.load(), start) + (Clock::now() - start) * rest_per_look;
  }
  const Locked locked{*lock_};
  if (result != Result::busy) uses_seen_ = now;
}

void Balancer::review(Clock::time_point now) {
  // With no spill, the scheduler repays what was borrowed. Otherwise a split on a full device may have left host pages.
  if ((quota_->spill_limit() == 0_B && quota_->turns() != nullptr) || (window_ && now < window_->end)) return;
  Window next{.end = {}, .start = time()};
  {
    const Locked locked{*lock_};
    next.shortages = stats_->retries;
    if (stats_->spilled_bytes.current == 0 && !(window_ && window_->follows_return)) return window_.reset();
  }
  if (window_ && next.shortages != window_->shortages) {
    // A spike that keeps coming would otherwise move the same pages back and forth.
    next.length = std::min<Clock::duration>(window_->length * (window_->follows_return ? 2 : 1), longest_window);
  } else if (window_) {
    const auto choose = [this](Tiering::Pages pages, Bytes room) PAGEWELL_LOCKED {
      Bytes lasting{};
      for (const Vacancy one : vacancies(room)) lasting += one.since <= window_->start ? one.size : 0_B;
      return Tiering::for_room(pages, excess(lasting, stats_->paused_bytes));
    };
    next.follows_return = run({.choose = choose}) == Result::done;
    next.length =
        std::max<Clock::duration>(next.follows_return ? window_->length : window_->length / 2, shortest_window);
  }
  next.end = now + next.length;
  window_ = next;
}

void Balancer::copy_ahead(Clock::time_point now) {
  // A switch of turns would have to wait for it.
  if (uses_ == nullptr || !capabilities_.aliasing || quota_->turns() != nullptr || now < next_copy_) return;
  next_copy_ = now + shortest_window;
  const Barrier::Pass paged_in{*barrier_, std::try_to_lock};
  if (!paged_in || driver_->safe_point() == nullptr) return;
  mover_->unless_moving([&] {
    copying_ = true;
    const Finally end{[this] {
      copying_ = false;
      copying_.notify_all();
    }};
    if (copies_forbidden_ != 0) return;
    const Captures::Hold no_capture = captures_->hold();
    const Locked locked{*lock_};
    if (!no_capture || stats_->host_held_bytes == 0_B) return;
    const Bytes room = copies_->room();
    if (room != 0_B && copies_->make(tiering_.next_to_leave(survey({}).pages, room, time()), time())) next_copy_ = now;
  });
}

void Balancer::recall(Range range, bool drains) {
  if (spilled() == 0_B || !capabilities_.aliasing) return;
  const auto choose = [this](Tiering::Pages pages, Bytes room)
                          PAGEWELL_LOCKED { return Tiering::for_wanted(pages, room + stats_->idle_bytes); };
  run({.choose = choose, .required = true, .drains = drains, .wanted = range});
}

Bytes Balancer::unspill() {
  const auto refusal = [] {
    return Error{Code::wrong_state, "cannot move spilled memory during a graph capture. End the capture first."};
  };
  if (captures_->under_way()) throw refusal();
  if (spilled() == 0_B) return 0_B;
  const auto choose = [this](Tiering::Pages pages, Bytes room)
                          PAGEWELL_LOCKED { return Tiering::for_room(pages, room + stats_->idle_bytes); };
  if (run({.choose = choose, .required = true, .vouched = true}) == Result::no_standstill && captures_->under_way()) {
    throw refusal();
  }
  return spilled();
}

// One stop

std::vector<Fences*> Balancer::all_fences() const {
  std::vector<Fences*> all{fences_};
  for (const Balancer* other : siblings_ ? siblings_() : std::vector<const Balancer*>{}) {
    if (other != this) all.push_back(other->fences_);
  }
  return all;
}

Balancer::Result Balancer::run(const Occasion& occasion) {
  Door* const door = driver_->safe_point();
  // Without aliasing, pages only change their names, and only to come back.
  const bool in_name_only = !capabilities_.aliasing && capabilities_.host_pages && !occasion.only_splits;
  if (door == nullptr && !in_name_only && !(occasion.vouched && capabilities_.aliasing)) return Result::nothing_to_do;
  // The tries are counted, not timed, since the process may be paged out between two of them.
  for (auto waited = 0ms;; waited += 1ms) {
    const Result result = try_once(occasion, door);
    if (result != Result::busy || !occasion.required || waited >= patience * 5) return result;
    std::this_thread::sleep_for(1ms);
  }
}

/// Whoever else has shut the door may be waiting for the heap's barrier, so this never waits for the door inside it.
Balancer::Result Balancer::try_once(const Occasion& occasion, Door* door) {
  std::optional<Barrier::Pass> paged_in;
  occasion.required ? paged_in.emplace(*barrier_) : paged_in.emplace(*barrier_, std::try_to_lock);
  Result result = Result::busy;
  if (!*paged_in) return result;
  mover_->unless_moving([&] {
    result = Result::nothing_to_do;
    {
      const Locked locked{*lock_};
      if (!choose(occasion).any()) return;
    }
    result = Result::no_standstill;
    if (captures_->under_way() || (occasion.required && occasion.drains && !fences_->wait())) return;
    if (door == nullptr) {
      const Captures::Hold no_capture = captures_->hold();
      if (no_capture) result = relocate(occasion, door);
    } else if (!door->shut()) {
      result = Result::busy;
    } else if (const Standstill standstill{*door, *captures_, all_fences(), patience}) {
      result = relocate(occasion, door);
    }
  });
  return result;
}

Balancer::Result Balancer::relocate(const Occasion& occasion, Door* door) {
  Counters moved;
  bool any_split = false;
  try {
    const InTurn turn{*lock_};
    std::vector<Residence*> frozen;
    for (const Arena* arena : lanes_->arenas()) frozen.push_back(arena->residence);
    for (Residence* residence : frozen) residence->moving = true;
    const Finally thaw{[&] {
      for (Residence* residence : frozen) residence->moving = false;
    }};
    const std::uint64_t splits = stats_->pages_split;
    moved = relocator_->carry_out(choose(occasion), time());
    tiering_.note_moved(moved.moved_out, moved.moved_in);
    any_split = stats_->pages_split != splits;
    survey(occasion);
  } catch (const Relocator::Lost& lost) {
    if (door != nullptr) door->abandon();
    barrier_->abandon();
    const Error error{Code::damaged,   "the driver failed while pages of ",
                      driver_->name(), " were being moved (",
                      lost.what(),     "). The device cannot be used any more. Restart the program."};
    (void)std::fprintf(stderr, "pagewell: %s\n", error.what());
    throw Error{error};
  }
  if (Budget* const budget = quota_->budget(); budget != nullptr && moved != Counters{}) budget->count(moved);
  return any_split || moved != Counters{} ? Result::done : Result::nothing_to_do;
}

Moves Balancer::choose(const Occasion& occasion) {
  // It drops the lock, so it comes before the survey.
  const Bytes margin = quota_->turns() != nullptr ? headroom_for_driver(quota_->device_total()) : 0_B;
  const Bytes room = occasion.only_splits ? 0_B : quota_->room_on_device(margin).least();
  return occasion.choose(survey(occasion).pages, room);
}

/// It also brings up to date which blocks' uses are reported.
Survey Balancer::survey(const Occasion& occasion) {
  UseTable* const uses = occasion.only_splits ? nullptr : uses_.load();
  Survey found{*lanes_,
               capabilities_.small_page,
               {.small_pages = !occasion.only_splits,
                .uses = uses,
                .allocations = stats_->allocations,
                .wanted = occasion.wanted}};
  if (uses != nullptr) {
    for (const Range block : std::exchange(watched_, found.spilled_blocks)) uses->set_watched(block, false);
    for (const Range block : watched_) uses->set_watched(block, true);
  }
  return found;
}

std::vector<Vacancy> Balancer::vacancies(Bytes room) {
  std::vector<Vacancy> found{{.since = 0, .size = room}};
  for (const Page* page : idle_->all()) {
    if (page->tier == Tier::device) found.push_back({.since = page->idle_since, .size = page->size});
  }
  return found;
}

}  // namespace pagewell
