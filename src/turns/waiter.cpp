#include "turns/waiter.h"

#include <cstdio>

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;
using Verdict = Turns::Verdict;

/// A stopped neighbour may be continued, and a drain that failed may work the next time.
constexpr auto time_to_hope = 3s;

/// Neighbours free a little more than is wanted, since the driver and the next allocations will want some too.
Bytes margin_of(const Outlook& outlook, Bytes room) { return std::min(256_MiB, (room + outlook.now) / 32); }

void warn_of_borrowing() {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  (void)std::fputs(
      "pagewell: the GPU's memory is with a process that cannot give it up now, so some tensors are in host memory "
      "until it does. They are slower there. `pagewell top` shows the process.\n",
      stderr);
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
  if (outlook.ahead != 0_B) return {};
  if (theirs == 0_B) return Verdict::last_room;
  if (room + outlook.now >= ask.wanted || outlook.now == outlook.coming()) {
    order(outlook, excess(outlook.ours - granted + margin_of(outlook, room), room), scene);
  }
  if (outlook.stuck == 0_B || room + outlook.coming() >= ask.wanted || !despairs(scene.now)) return {};
  warn_of_borrowing();
  return Verdict::borrow;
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
  if (outlook.ahead != 0_B && room < outlook.ahead + outlook.ours) return Progress::waiting;

  // Room that cannot become enough is left to those who can use it.
  const bool short_for_good = outlook.fresh && room + outlook.coming() < outlook.ours;
  const bool borrows = short_for_good && may_borrow && despairs(scene.now);
  if (room + outlook.now >= outlook.ours || borrows) {
    const Bytes margin = margin_of(outlook, room) + (scene.mine.occasional != 0 ? 0_B : seat.dropped);
    order(outlook, excess(outlook.ours + margin, room), scene);
    if (room != 0_B && pager.page_in(Tier::device)) return Progress::moving;
    if (outlook.coming() != 0_B) return Progress::waiting;
  } else if (!short_for_good) {
    return Progress::waiting;
  }
  if (scene.now >= next_plea_) {
    // Processes that take no turns still give up their idle pages.
    next_plea_ = scene.now + 1s;
    if (seat.budget->ask_neighbours(out)) return Progress::waiting;
  }
  if (!may_borrow || !despairs(scene.now) || !seat.heap->driver().capabilities().host_pages) return Progress::hopeless;
  warn_of_borrowing();
  seat.has_borrowed = true;
  return pager.page_in(Tier::host) ? Progress::moving : Progress::hopeless;
}

bool Waiter::could_repay(const Seat& seat, Scene scene) {
  const Bytes size = seat.figures.on_host;
  const Outlook outlook = outlook_for(scene.mine, scene.others, seat.device, Time{}, scene.now);
  return size <= seat.pager().room_under_caps() && size <= seat.pager().room() + outlook.now + outlook.later;
}

}  // namespace pagewell::turns
