#include "turns/waiter.h"

#include <cstdio>

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;
using Verdict = Turns::Verdict;

/// A stopped neighbour may be continued, and a drain that failed may work the next time.
constexpr auto time_to_hope = 3s;

/// Neighbours free a little more than is wanted, since the next allocations will want some too.
Bytes margin_of(const Outlook& outlook, Bytes room) { return std::min(256_MiB, (room + outlook.now) / 32); }

void warn(bool borrows) {
  static std::array<std::atomic<bool>, 2> warned{};
  if (warned.at(borrows ? 1 : 0).exchange(true)) return;
  (void)std::fprintf(stderr,
                     "pagewell: the GPU's memory is with a process that cannot give it up now, so %s until it does. "
                     "`pagewell top` shows the process.\n",
                     borrows ? "some tensors are in host memory, and slower," : "this one waits");
}

}  // namespace

Outlook Waiter::look(DeviceKey device, Bytes wanted, Scene scene) {
  want(scene.mine, device, wanted);
  turn_->describe(scene.mine);
  return outlook_for(scene.mine, scene.others, device, turn_->waiting_since(), scene.now);
}

void Waiter::order(const Outlook& outlook, Bytes amount, Scene scene) {
  turn_->note_moving(scene.now);
  for (const Order& order : outlook.orders(amount)) {
    const auto vacant = std::ranges::find(scene.mine.orders, std::uint64_t{0}, &Order::process);
    if (vacant != scene.mine.orders.end()) *vacant = order;
  }
}

bool Waiter::despairs(Time now) {
  doubted_ = true;
  hopeless_since_ = hopeless_since_.value_or(now);
  return now >= *hopeless_since_ + time_to_hope;
}

std::optional<Verdict> Waiter::judge(Ask& ask, Scene scene) {
  const Bytes granted = scene.mine.on(ask.device).wanted;
  const Outlook outlook = look(ask.device, ask.wanted, scene);
  const Bytes theirs = outlook.coming() + outlook.stuck;
  if (outlook.fresh) ask.neighbours_had = std::max(ask.neighbours_had, theirs);
  const Bytes room = ask.room ? ask.room() : excess(ask.neighbours_had, theirs);

  if (room >= outlook.ahead + ask.wanted) return Verdict::room;
  if (!outlook.fresh) return {};
  if (room + theirs < ask.least) return Verdict::never;
  const bool hopeless = outlook.stuck != 0_B && room + outlook.coming() < ask.wanted;
  const bool desperate = hopeless && despairs(scene.now);
  turn_->set_hopeless(desperate);
  if (desperate) {
    if (!ask.may_borrow && room >= ask.least && !std::exchange(tried_last_room_, true)) return Verdict::last_room;
    warn(ask.may_borrow);
    return ask.may_borrow ? std::optional{Verdict::borrow} : std::nullopt;
  }
  if (outlook.ahead != 0_B) return {};
  if (theirs == 0_B) return Verdict::last_room;
  if (room + outlook.now >= ask.wanted || outlook.now == outlook.coming()) {
    order(outlook, excess(outlook.ours - granted + margin_of(outlook, room), room), scene);
  }
  return {};
}

std::optional<Verdict> Waiter::judge_at_once(const Ask& ask) {
  if (ask.room && ask.room() >= ask.wanted) return Verdict::room;
  return ask.may_borrow ? std::optional{Verdict::borrow} : std::nullopt;
}

Waiter::Progress Waiter::bring_back(std::span<Seat> seats, bool may_borrow, Scene scene) {
  bool moving = false;
  bool hopeless = false;
  for (Seat& seat : seats) {
    const Progress progress = bring_back(seat, may_borrow, scene);
    moving = moving || progress == Progress::moving;
    hopeless = hopeless || progress == Progress::hopeless;
  }
  if (moving) return Progress::moving;
  bool complete = true;
  for (const Seat& seat : seats) complete = seat.pager().finish_page_in() && complete;
  if (complete) return Progress::complete;
  return hopeless ? Progress::hopeless : Progress::waiting;
}

Waiter::Progress Waiter::bring_back(Seat& seat, bool may_borrow, Scene scene) {
  Pager& pager = seat.pager();
  const Bytes out = seat.figures.out;
  if (out == 0_B) return pager.page_in(Tier::device) ? Progress::moving : Progress::complete;
  const Outlook outlook = look(seat.device, out, scene);
  const Bytes room = pager.room();
  const bool short_for_good = outlook.fresh && room + outlook.coming() < outlook.ours;
  const bool first = outlook.ahead == 0_B || room >= outlook.ahead + outlook.ours;
  turn_->set_hopeless(short_for_good);
  if (!short_for_good && (!first || room + outlook.now < outlook.ours)) return Progress::waiting;

  // Room that cannot become enough is left to those who can use it, until host pages are to make up the rest.
  if (!short_for_good || (first && may_borrow && despairs(scene.now))) {
    const Bytes margin =
        pager.headroom() + std::max(margin_of(outlook, room), scene.mine.occasional != 0 ? 0_B : seat.dropped);
    if (outlook.ahead == 0_B) order(outlook, excess(outlook.ours + margin, room), scene);
    turn_->note_moving(scene.now);
    const bool spares_headroom = outlook.any_running && outlook.now != 0_B;
    const Bytes least = spares_headroom ? pager.headroom() + std::min(out, pager.step_in()) : 1_B;
    if (room >= least && pager.page_in(Tier::device)) return Progress::moving;
    if (outlook.coming() != 0_B) return Progress::waiting;
  }
  const bool desperate = despairs(scene.now);
  if (scene.now >= next_plea_) {
    // Processes that take no turns still give up their idle pages.
    next_plea_ = scene.now + 1s;
    if (seat.budget->ask_neighbours(out)) return Progress::waiting;
  }
  if (!may_borrow || !desperate || !seat.heap->driver().capabilities().host_pages) return Progress::hopeless;
  warn(true);
  seat.has_borrowed = true;
  return pager.page_in(Tier::host) ? Progress::moving : Progress::hopeless;
}

bool Waiter::could_repay(const Seat& seat, Scene scene) {
  const Bytes size = seat.figures.on_host;
  const Outlook outlook = outlook_for(scene.mine, scene.others, seat.device, Time{}, scene.now);
  return size <= seat.pager().room_under_caps() && size <= seat.pager().room() + outlook.now + outlook.later;
}

}  // namespace pagewell::turns
