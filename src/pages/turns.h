// How a heap that takes turns with other programs waits for them to make room.
#pragma once

#include <algorithm>
#include <memory>

#include "base/heap_lock.h"
#include "base/units.h"

namespace pagewell {

/// The driver takes memory for itself in calls that the gate cannot see or repeat, as when a library first loads a
/// kernel. So while any neighbour has memory to give, a heap that takes turns leaves this much of the device free.
constexpr Bytes headroom_for_driver(Bytes device_total) { return std::min(device_total / 128, 512_MiB); }

class Turns {
 public:
  enum class Verdict : std::uint8_t {
    room,
    last_room,  // Nobody has more to give.
    borrow,     // Those who have the room cannot give it up now, so host pages must do.
    never,
  };

  struct Grant {
    Verdict verdict = Verdict::never;
    std::shared_ptr<void> hold;  // While it lives, others who wait leave the room alone.
  };

  virtual ~Turns() = default;

  /// Waits until the device has `wanted` free, or at least `least`. The caller holds nothing that would keep its own
  /// heap from being paged out meanwhile.
  virtual Grant await_room(Bytes least, Bytes wanted, bool may_borrow) PAGEWELL_UNLOCKED = 0;
};

/// The waits of one call that tries again and again. Each asks for more, until there is no more to be had.
class RoomSeeker {
 public:
  /// `turns` is null if the heap takes none. Unless it `may_borrow`, it waits for as long as a neighbour is stuck.
  RoomSeeker(Turns* turns, bool may_borrow) : turns_{turns}, may_borrow_{may_borrow} {}

  /// The process may be paged out before it can use a grant, so even the last of the room is worth a few tries.
  [[nodiscard]] bool can_wait() const { return turns_ != nullptr && short_grants_ < 3; }
  [[nodiscard]] bool leaves_headroom() const { return turns_ != nullptr && short_grants_ == 0; }
  [[nodiscard]] bool borrows() const { return grant_.verdict == Turns::Verdict::borrow; }

  /// Whether another try is worth while.
  bool wait(Bytes least, Bytes wanted) PAGEWELL_UNLOCKED {
    if (!can_wait()) return false;
    may_borrow_ = may_borrow_ && !borrows();  // It has been of no use.
    grant_ = {};
    grant_ = turns_->await_room(least, wanted + more_, may_borrow_);
    more_ = std::max(more_ * 2, 32_MiB);
    short_grants_ += grant_.verdict == Turns::Verdict::room ? 0 : 1;
    return grant_.verdict != Turns::Verdict::never;
  }

 private:
  Turns* turns_;
  bool may_borrow_;
  Turns::Grant grant_;
  Bytes more_{};
  int short_grants_ = 0;
};

}  // namespace pagewell
