// The side of taking turns that wants room: for threads that ask, and for pages that are out.
#pragma once

#include "turns/asks.h"
#include "turns/policy.h"
#include "turns/seat.h"
#include "turns/turn.h"

namespace pagewell::turns {

/// One thread uses it. Each step leaves in `mine` what the process wants and what it orders.
class Waiter {
 public:
  enum class Progress : std::uint8_t {
    waiting,
    moving,
    hopeless,  // Nobody who could make the room is going to.
    complete,
  };

  /// What a step is given.
  struct Scene {
    Standing& mine;
    std::span<const Neighbour> others;
    Time now;
  };

  explicit Waiter(Turn& turn) : turn_{&turn} {}

  /// While the process runs. Empty if the thread has to wait on.
  std::optional<Turns::Verdict> judge(Ask& ask, Scene scene);
  /// While it is stopped. With `may_borrow`, host pages stand in once it has been hopeless for a while.
  Progress bring_back(std::span<Seat> seats, bool may_borrow, Scene scene);
  /// Whether the device could give a running process room for its borrowed pages.
  [[nodiscard]] static bool could_repay(const Seat& seat, Scene scene);

  /// While the process drains, for a thread that a peer's collective may be waiting for. It cannot wait for its turn.
  [[nodiscard]] static std::optional<Turns::Verdict> judge_at_once(const Ask& ask);

  /// Before each round of steps. Figures lag a neighbour's moves, so only an unbroken run of doubts counts.
  void begin_round() {
    if (!std::exchange(doubted_, false)) hopeless_since_.reset();
  }
  void forget() { tried_last_room_ = false; }

 private:
  Progress bring_back(Seat& seat, bool may_borrow, Scene scene);
  Outlook look(DeviceKey device, Bytes wanted, Scene scene);
  void order(const Outlook& outlook, Bytes amount, Scene scene);
  bool despairs(Time now);

  Turn* turn_;
  std::optional<Time> hopeless_since_;
  Time next_plea_{};
  bool doubted_ = false;
  bool tried_last_room_ = false;
};

}  // namespace pagewell::turns
