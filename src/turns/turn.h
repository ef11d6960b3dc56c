// The times of one process's turns: whether it is busy, its place in the queue, and how long it may keep the device.
#pragma once

#include <algorithm>
#include <utility>

#include "turns/standing.h"

namespace pagewell::turns {

class Turn {
 public:
  /// With no `slice`, slices follow what the process's switches cost.
  Turn(std::optional<Duration> slice, Time now) : slice_{slice}, last_active_{now}, busy_since_{now}, began_{now} {}

  void note_activity(Time now) {
    if (std::exchange(rested_, {}) >= idle_after()) busy_since_ = now;
    last_active_ = now;
  }
  /// Only a rest that was seen counts. A call may have come at any time in a long move, and a drain is work.
  void note_rest(Duration length) { rested_ += length; }
  [[nodiscard]] Time last_active() const { return last_active_; }

  [[nodiscard]] bool waits() const { return waiting_since_.has_value(); }
  [[nodiscard]] Time waiting_since() const { return waiting_since_.value_or(Time{}); }

  /// Joins the queue. One that only needs more room within its slice keeps the place that won it the slice.
  void wait(bool running, Time now) {
    using namespace std::chrono_literals;
    if (waits()) return;
    waiting_since_ = now;
    continues_ = running && has_had_one_ && now < began_ + slice();
    if (continues_) return;
    occasional_ = now - busy_since_ < 250ms;
    // Occasional requests go first, but cannot keep a busy program out for ever.
    place_ = occasional_ ? now : now + 10s;
  }

  /// Joins it where another process of its command is.
  void wait_with(const Standing& kin, Time now) {
    if (waits()) return;
    wait(false, now);
    place_ = kin.place;
    occasional_ = kin.occasional != 0;
  }

  /// While nobody could make its room, it lets everybody pass.
  void set_hopeless(bool hopeless) { hopeless_ = hopeless; }

  /// Its turn has come, and pages have begun to move for it.
  void note_moving(Time now) { moving_since_ = moving_since_.value_or(now); }

  /// Leaves the queue, and returns how long it waited.
  Duration end_wait(Time now) {
    if (!waits()) return {};
    if (moving_since_) {
      cost_ = (continues_ ? cost_ : Duration{}) + (now - *moving_since_);
      if (!continues_) began_ = now;
      has_had_one_ = true;
    }
    moving_since_.reset();
    hopeless_ = false;
    last_active_ = now;
    const Duration waited = now - std::exchange(waiting_since_, std::nullopt).value_or(now);
    busy_since_ += waited;
    return waited;
  }

  /// It has been stopped, so any place that it had is used up.
  void forfeit() {
    has_had_one_ = false;
    moving_since_.reset();
    if (continues_) waiting_since_.reset();
  }

  void describe(Standing& standing) const {
    using namespace std::chrono_literals;
    standing.last_active = last_active_;
    standing.idle_after = idle_after();
    standing.waits = waits() ? 1 : 0;
    standing.occasional = occasional_ ? 1 : 0;
    standing.place = hopeless_ ? std::max(place_, standing.written) + 1h : place_;
    standing.slice_end = began_ + slice();
    standing.short_slice_end = began_ + std::min(slice(), std::max<Duration>(cost_ * 3 / 2, 50ms));
  }

 private:
  /// Switching then takes a seventeenth of the time.
  [[nodiscard]] Duration slice() const {
    using namespace std::chrono_literals;
    return slice_.value_or(std::clamp<Duration>(cost_ * 16, 500ms, 60s));
  }
  [[nodiscard]] Duration idle_after() const {
    using namespace std::chrono_literals;
    return std::clamp<Duration>(cost_ / 2, 100ms, 5s);
  }

  std::optional<Duration> slice_;
  Time last_active_;
  Time busy_since_;
  Time began_;
  Duration rested_{};
  Duration cost_{};  // Of getting this turn.
  Time place_{};
  std::optional<Time> waiting_since_;
  std::optional<Time> moving_since_;
  bool occasional_ = false;
  bool hopeless_ = false;
  bool continues_ = false;
  bool has_had_one_ = false;
};

}  // namespace pagewell::turns
