#include "turns/scheduler.h"

#include <unistd.h>

#include <cstdio>

#include "base/host_memory.h"
#include "ledger/presence.h"

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;
using Wish = Pausing::Wish;
using ledger::Activity;

/// Orders come and go as the waiter's figures change, so each is taken to stand this long.
constexpr auto order_lasts = 30ms;
constexpr auto time_to_recover = 5s;
/// Copies are kept for the next switch, unless none seems to be coming.
constexpr auto copies_last = 10min;

/// It doubles with each failure, so that a process with long kernels gives way in the end.
Duration drain_patience(unsigned refusals) { return 2s * (1U << std::min(refusals, 4U)); }

}  // namespace

Scheduler::Scheduler(Settings settings)
    : settings_{std::move(settings)},
      mine_{.process = ledger::new_identity(),
            .command = settings_.command,
            .pid = static_cast<std::uint64_t>(getpid()),
            .pid_namespace = ledger::own_pid_namespace()} {}

void Scheduler::add(Heap& heap, Budget& budget) {
  const MutexLock lock{arrivals_mutex_};
  arrivals_.push_back({.device = key_of(heap.driver().uuid()), .heap = &heap, .budget = &budget});
}

std::chrono::microseconds Scheduler::tick() noexcept {
  moved_ = false;
  attempt([this] {
    try {
      observe();
      heed_client();
      if (mine_.phase == Phase::running) run();
      if (drains()) drain();
      if (mine_.phase == Phase::stopped && !moved_ && !loss_) stay_stopped();
    } catch (const Error& error) {
      fail(error);
    }
  });
  attempt([this] { publish(); });
  if (moved_) return 0us;
  if (drains() || lately_ordered() || mine_.orders.front().process != 0) return 500us;
  return takes_turns() || paused_until_used_ || turn_.waits() ? 4ms : 100ms;
}

bool Scheduler::lately_ordered() const { return now_ < last_ordered_ + order_lasts; }

bool Scheduler::all_pages_in() noexcept {
  return std::ranges::all_of(seats_, [](const Seat& seat) {
    bool back = false;
    attempt([&] { back = seat.pager().finish_page_in(); });
    return back;
  });
}

void Scheduler::end() noexcept {
  asks_.close();
  all_pages_in() ? safe_point_.leave() : safe_point_.abandon();
}

/// A heap that opens while the process is stopped has not been drained, and is left out until it runs again.
void Scheduler::seat_arrivals() {
  const MutexLock lock{arrivals_mutex_};
  if (mine_.phase > Phase::draining) {
    called_back_ = called_back_ || !arrivals_.empty();
    return;
  }
  for (const Seat& seat : std::exchange(arrivals_, {})) {
    seats_.push_back(seat);
    safe_point_.add(*seat.heap, *seat.heap->driver().watch()->door());
  }
}

void Scheduler::observe() {
  const Time before = std::exchange(now_, Clock::now());
  seat_arrivals();
  waiter_.begin_round();
  const bool running = mine_.phase == Phase::running;
  const bool asked = asks_.any();
  const bool involved = asked || turn_.waits() || drains() || lately_ordered();
  const bool due = !running && (safe_point_.wanted() || now_ > mine_.written + Board::heartbeat);
  contended_ = takes_turns() && (involved || due || board_.contended());
  if (contended_) others_ = board_.read(mine_, now_);
  if (!contended_ && running) others_.clear();
  if (safe_point_.called() || asked || (running && contended_ && safe_point_.devices_busy())) {
    turn_.note_activity(now_);
  } else if (mine_.phase != Phase::draining) {
    turn_.note_rest(now_ - before);
  }

  mine_.holdings = {};
  mine_.orders = {};
  if (running) return;  // Even a look takes the heap's lock from the program.
  for (Seat& seat : seats_) seat.figures = seat.pager().figures();
}

void Scheduler::heed_client() {
  pausing_.serve();
  if (loss_) pausing_.fail(*loss_);
  if (pausing_.wish() == Wish::hold || pausing_.wish() == Wish::pause) {
    if (mine_.phase == Phase::running) begin_drain(Reason::client);
    reason_ = Reason::client;
    if (const int calls = pausing_.take_step(); calls != 0 && mine_.phase == Phase::drained) step(calls);
  } else if (reason_ == Reason::client) {
    call_back();
  }
}

// Running

void Scheduler::run() {
  const Kin kin = kin_of(mine_, others_, now_);
  if ((kin.ordered || kin.any_stopping) && !kin.any_refusing && now_ >= mine_.refuses_until) {
    return begin_drain(Reason::neighbour);
  }
  if (asks_.any()) return judge_asks();
  if (turn_.waits()) count({.wait_time = turn_.end_wait(now_)});
  waiter_.forget();
  if (wants_repayment()) begin_drain(Reason::repayment);
  if (drop_copies_at_ && now_ >= next_host_check_) review_copies();
}

/// While the pages are in, their copies are only a cache, and a pinned one that the kernel cannot drop.
void Scheduler::review_copies() {
  next_host_check_ = now_ + 250ms;
  if (const DeviceMemory host = host_memory(); now_ < drop_copies_at_ && host.free >= host.total / 4) return;
  drop_copies_at_.reset();
  for (const Seat& seat : seats_) seat.pager().drop_copies();
}

void Scheduler::judge_asks() {
  turn_.wait(true, now_);
  for (const auto& [device, size] : asks_.granted()) want(mine_, device, size);
  for (Ask* ask : asks_.undecided()) {
    std::optional<Turns::Verdict> verdict = Turns::Verdict::never;  // If the driver fails.
    attempt([&] { verdict = waiter_.judge(*ask, scene()); });
    if (verdict) decide(*ask, *verdict);
  }
}

void Scheduler::decide(const Ask& ask, Turns::Verdict verdict) {
  for (Seat& seat : seats_) {
    if (seat.device == ask.device && verdict == Turns::Verdict::borrow) seat.has_borrowed = true;
  }
  asks_.decide(ask, verdict);
}

bool Scheduler::wants_repayment() {
  if (now_ < std::max(next_repayment_, mine_.refuses_until) || now_ > turn_.last_active() + 1s ||
      std::ranges::none_of(seats_, &Seat::has_borrowed)) {
    return false;
  }
  next_repayment_ = now_ + 1s;
  if (takes_turns()) others_ = board_.read(mine_, now_);
  return std::ranges::any_of(seats_, [this](Seat& seat) {
    seat.figures = seat.pager().figures();
    return seat.has_borrowed && Waiter::could_repay(seat, scene());
  });
}

// Draining

void Scheduler::begin_drain(Reason reason) {
  reason_ = reason;
  mine_.phase = Phase::draining;
  mine_.stepped = now_;
  pacer_ = {};
  drain_deadline_ = now_ + drain_patience(refusals_);
}

void Scheduler::drain() {
  const bool drained = safe_point_.approach();
  if (std::exchange(mine_.phase, drained ? Phase::drained : Phase::draining) != mine_.phase) phase_began_ = now_;
  if (reason_ == Reason::client) {
    if (drained && pausing_.wish() == Wish::pause) stop();
    return;
  }
  const Kin kin = reason_ == Reason::neighbour ? kin_of(mine_, others_, now_) : Kin{};
  if (drained && kin.all_drained) return stop();
  if (now_ > drain_deadline_ || kin.any_refusing) return refuse();
  const int calls =
      drained && kin.at_work_since && calls_wait() ? pacer_.calls(phase_began_, *kin.at_work_since, now_) : 0;
  if (calls == 0) return;
  // Either this process sees that another has stopped, or that one sees this step and pages nothing out.
  mine_.phase = Phase::draining;
  mine_.stepped = now_;
  publish();
  if (!kin_of(mine_, board_.read(mine_, now_), now_).any_stopped) step(calls);
}

void Scheduler::step(int calls) {
  for (const Ask* ask : asks_.undecided()) {
    if (const std::optional<Turns::Verdict> verdict = Waiter::judge_at_once(*ask)) decide(*ask, *verdict);
  }
  safe_point_.step(calls);
}

void Scheduler::stop() {
  mine_.phase = Phase::stopped;
  committed_ = reason_ != Reason::neighbour;
  called_back_ = false;
  moved_ = true;
  turn_.forfeit();
  for (Seat& seat : seats_) {
    seat.level.reset();
    seat.dropped = seat.heap->stats().idle_bytes;
  }
}

// Stopped

SwapPlace Scheduler::place() const {
  return {.keep = pausing_.wish() == Wish::pause && pausing_.terms().to_disk != 0 ? Keep::disk : Keep::host,
          .host_limit = settings_.host_limit,
          .folder = settings_.backup_folder()};
}

void Scheduler::stay_stopped() {
  if (reason_ == Reason::client) return stay_paused();
  if (reason_ == Reason::repayment) {
    for (Seat& seat : seats_) {
      if (!seat.has_borrowed) continue;
      seat.has_borrowed = seat.pager().page_out_host_pages(place());
      moved_ = true;
    }
    if (!moved_) call_back();
    return;
  }

  const Kin kin = kin_of(mine_, others_, now_);
  if (!committed_ && !kin.all_drained) {
    mine_.phase = Phase::drained;
    return;
  }
  // A peer has started again, and may need this process's calls to drain.
  if (kin.ordered && !kin.all_drained && !kin.any_refusing && all_pages_in()) return begin_drain(Reason::neighbour);
  if (!std::exchange(committed_, true) || kin.ordered) last_ordered_ = now_;
  if (called_back_ || calls_wait()) turn_.wait(false, now_);
  if (kin.first_waiting != nullptr) turn_.wait_with(*kin.first_waiting, now_);
  if (!page_out_as_ordered()) come_back(kin);
}

void Scheduler::stay_paused() {
  if (pausing_.wish() != Wish::pause) return;
  turn_.end_wait(now_);
  const std::optional<std::chrono::nanoseconds> awaited = pausing_.awaited();
  if (awaited || (pausing_.terms().releasing == 0 && now_ >= mine_.refuses_until)) {
    for (const Seat& seat : seats_) moved_ = seat.pager().page_out(0_B, place()) || moved_;
    if (moved_) return;
    for (const Seat& seat : seats_) seat.heap->report_paused();
  }
  paused_until_used_ = pausing_.terms().until_used != 0;
  if (awaited && !std::exchange(was_paused_, true)) count({.pauses = 1, .pause_time = *awaited});
  pausing_.succeed();
  if (paused_until_used_ && calls_wait()) pausing_.end_pause();
}

/// False if nobody has wanted anything lately.
bool Scheduler::page_out_as_ordered() {
  const bool ordered = lately_ordered() && now_ >= mine_.refuses_until;
  for (Seat& seat : seats_) {
    if (const std::optional<Bytes> level = ordered_level(mine_, others_, seat.device)) {
      seat.level = std::min(*level, seat.level.value_or(*level));
    }
    if (!ordered) seat.level.reset();
    if (seat.level && seat.pager().page_out(*seat.level, place())) moved_ = gave_way_ = true;
    if (ordered && turn_.waits()) want(mine_, seat.device, seat.figures.out);
  }
  if (moved_) last_ordered_ = Clock::now();
  return ordered;
}

void Scheduler::come_back(const Kin& kin) {
  if (!turn_.waits() && std::ranges::any_of(seats_, [](const Seat& seat) { return seat.figures.out != 0_B; })) {
    for (const Seat& seat : seats_) seat.pager().drop_freed();
    return;
  }
  const bool resuming = pausing_.wish() == Wish::resume;
  Waiter::Progress progress{};
  try {
    progress = waiter_.bring_back(seats_, !resuming, scene());
    failing_since_.reset();
  } catch (const Error& error) {
    failing_since_ = failing_since_.value_or(now_);
    if (error.code() == Code::damaged || (!resuming && now_ > *failing_since_ + time_to_recover)) break_down(error);
    pausing_.fail(error);
    return;
  }
  moved_ = progress == Waiter::Progress::moving;
  if (progress == Waiter::Progress::complete && resuming) return pausing_.succeed();
  if (progress == Waiter::Progress::complete && !kin.any_out) return start();
  const std::optional<Code> overdue = pausing_.overdue();
  if (progress != Waiter::Progress::hopeless || !overdue) return;
  const Seat& seat = *std::ranges::max_element(seats_, {}, [](const Seat& one) { return one.figures.out; });
  pausing_.fail(
      Error{*overdue, concat("it needs ", seat.figures.out, " on ", seat.heap->driver().name(), ", which has ",
                             seat.pager().room(), " for it.", seat.budget->neighbours(),
                             " It is still paused. Pause or end a neighbour, or give a timeout to wait for room")});
}

void Scheduler::start() {
  now_ = Clock::now();
  const Duration waited = turn_.end_wait(now_);
  for (const Seat& seat : seats_) seat.heap->report_paused();  // Its reservation is its own again.
  safe_point_.leave();
  mine_.phase = Phase::running;
  paused_until_used_ = false;
  waiter_.forget();
  if (asks_.any()) turn_.wait(true, now_);
  if (now_ >= mine_.refuses_until) refusals_ = 0;
  drop_copies_at_ = takes_turns() ? now_ + copies_last : now_;
  const std::uint64_t switches = std::exchange(gave_way_, false) ? 1 : 0;
  count(std::exchange(was_paused_, false) ? Counters{.resumes = 1, .resume_time = waited}
                                          : Counters{.switches = switches, .wait_time = waited});
}

/// Its own reason to stop has ended.
void Scheduler::call_back() {
  reason_ = Reason::neighbour;
  called_back_ = committed_ = true;
  if (mine_.phase == Phase::stopped) return;
  safe_point_.leave();
  mine_.phase = Phase::running;
}

// Failures

/// To drain or to page out.
void Scheduler::fail(const Error& error) {
  if (pausing_.fail(error)) return;
  if (mine_.phase != Phase::running && !std::exchange(warned_, true)) {
    const bool full = error.code() == Code::storage || error.code() == Code::out_of_memory;
    (void)std::fprintf(
        stderr, "pagewell: cannot page this process out: %s.%s\n", error.what(),
        full ? " Free some host memory or disk space, or set PAGEWELL_BACKUP_DIR to a folder with room." : "");
  }
  if (reason_ == Reason::repayment) call_back();
  refuse();
}

void Scheduler::refuse() {
  mine_.refuses_until = now_ + drain_patience(refusals_++);
  if (drains()) call_back();
}

/// Pages that cannot come back must not be used, and the program must not wait for them for ever.
void Scheduler::break_down(const Error& error) {
  loss_.emplace(error.code(), "cannot bring the process's GPU memory back: ", error.what(),
                ". Its GPU calls fail from now on. Check the disk, and start it again");
  (void)std::fprintf(stderr, "pagewell: %s.\n", loss_->what());
  asks_.close();
  safe_point_.abandon();
  turn_.end_wait(now_);
}

// Telling others

Reply Scheduler::status() {
  Reply reply;
  if (mine_.phase >= Phase::drained) reply.drained = calls_wait() ? Drained::with_calls_waiting : Drained::yes;
  for (const Seat& seat : seats_) {
    const Pager::Figures figures = seat.pager().figures();
    reply.out += figures.out;
    reply.resident += figures.movable + figures.fixed;
  }
  return reply;
}

void Scheduler::count(const Counters& counters) {
  for (const Seat& seat : seats_) {
    Counters all = seat.pager().take_counters();
    all += counters;
    if (all != Counters{}) seat.budget->count(all);
  }
}

void Scheduler::publish() {
  const bool stopped = mine_.phase == Phase::stopped;
  if (stopped && !moved_) count({});
  if (stopped && pausing_.wish() == Wish::pause && !pausing_.awaited()) {
    activity_ = Activity::paused;
  } else if (turn_.waits()) {
    activity_ = Activity::waiting;
  } else if (stopped) {
    activity_ = Activity::paged_out;
  } else {
    activity_ = now_ < turn_.last_active() + 1s ? Activity::running : Activity::idle;
  }

  const Time now = Clock::now();
  const bool due = now > mine_.written + Board::heartbeat || now < mine_.written;
  if (!takes_turns() || !(contended_ || moved_ || due)) return;
  mine_.written = now;
  mine_.alone = reason_ != Reason::neighbour ? 1 : 0;
  if (loss_) mine_.refuses_until = now + 1min;
  turn_.describe(mine_);
  for (const Seat& seat : seats_) {
    Holding* const holding = holding_on(mine_, seat.device);
    if (holding == nullptr) break;
    const Pager::Figures figures = seat.pager().figures();
    holding->movable = figures.movable;
    holding->out = figures.out;
    if (stopped) holding->wanted = std::min(holding->wanted, figures.out);
  }
  board_.write(mine_);
}

}  // namespace pagewell::turns
