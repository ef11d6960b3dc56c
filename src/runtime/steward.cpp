#include "runtime/steward.h"

#include "base/threads.h"
#include "move/balancer.h"
#include "runtime/paging.h"
#include "share/orphans.h"

namespace pagewell {
namespace {

using namespace std::chrono_literals;

constexpr auto period = 20ms;
/// A review takes the heap's lock, and a thread that meets it there loses far more time than the lock is held.
constexpr unsigned periods_to_review = 4;
/// The driver has one lock for memory calls, and this pause lets the program's own through.
constexpr auto between_host_pages = 200us;

}  // namespace

Steward::Steward(ledger::Member& member, Heap& heap, const Regions& regions)
    : member_{&member},
      heap_{&heap},
      regions_{&regions},
      stock_{heap},
      thread_{start_thread("pagewell", [this](const std::stop_token& stop) { run(stop); })} {}

void Steward::run(const std::stop_token& stop) {
  bool stocking = false;
  for (unsigned tick = 0; !stop.stop_requested(); ++tick) {
    std::this_thread::sleep_for(std::exchange(stocking, false) ? between_host_pages : period);
    // The thread outlasts its steps: nothing joins it at exit, and only it refers to a process's own steward.
    unless_exiting([&] {
      attempt([this] { answer(); });
      if (tick % periods_to_review == 0) attempt([this] { review(); });
      attempt([&] { stocking = stock_.grow(); });
    });
  }
}

void Steward::review() {
  const bool anew = member_->mend();
  // Before the figures, which are then at least as new.
  const ledger::Activity activity = heap_->driver().watch() != nullptr ? process_activity() : ledger::Activity::unknown;
  const Stats stats = heap_->stats();
  publish(stats, activity, anew);
  stock_.review(stats, member_->reserved(), ledger::Clock::now());
  heap_->balancer().review(Balancer::Clock::now());
  heap_->balancer().copy_ahead(Balancer::Clock::now());
}

void Steward::answer() {
  if (!sparing_ && !member_->asked()) return;
  sparing_ = false;  // A driver that fails has answered too.
  attempt([this] { sparing_ = !heap_->spare_idle(); });
  if (sparing_) return;
  attempt([this] { heap_->balancer().compact(); });
  member_->answer();
}

void Steward::publish(const Stats& stats, ledger::Activity activity, bool anew) {
  if (member_->has_lent()) heap_->report_paused();  // A loan that did not fit back then may do so now.
  const std::array now{stats.live_bytes.all.added, stats.live_bytes.all.current, stats.held_bytes.all.current,
                       raw(stats.idle_bytes),      raw(stats.paused_bytes),      stats.spilled_bytes.current,
                       raw(stats.paged_out_bytes), std::uint64_t{raw(activity)}};
  std::vector<ledger::OrphanedRange> orphans;
  for (const auto& [owner, range] : share::orphans(*heap_)) orphans.push_back({.owner = raw(owner), .range = range});
  Watch* const watch = heap_->driver().watch();
  std::map<std::string, Bytes> libraries = watch != nullptr ? watch->libraries() : std::map<std::string, Bytes>{};
  if (now == published_ && orphans == published_orphans_ && libraries == published_libraries_ && !anew) return;
  ledger::Usage usage{.live = Bytes{stats.live_bytes.all.current},
                      .idle = stats.idle_bytes,
                      .spilled = Bytes{stats.spilled_bytes.current},
                      .tags = {},
                      .orphans = orphans,
                      .libraries = libraries,
                      .peak_live = stats.highest_live_bytes,
                      .peak_held = stats.highest_held_bytes,
                      .peak_spilled = Bytes{stats.spilled_bytes.peak},
                      .paged_out = stats.paged_out_bytes,
                      .activity = activity,
                      .takes_turns = watch != nullptr && takes_turns()};
  for (const auto& [tag, its] : regions_->stats(regions_->tags().empty() ? nullptr : heap_)) {
    if (its.live_bytes + its.held_bytes + its.paused_bytes == 0_B) continue;
    usage.tags[tag] = {.live_bytes = its.live_bytes, .held_bytes = its.held_bytes, .paused_bytes = its.paused_bytes};
  }
  member_->publish(std::move(usage));
  published_ = now;
  published_orphans_ = std::move(orphans);
  published_libraries_ = std::move(libraries);
}

}  // namespace pagewell
