// When a rank that has drained lets more of its calls through, since a peer's collective may be waiting for one.
#pragma once

#include <algorithm>

#include "turns/standing.h"

namespace pagewell::turns {

/// A peer that has not drained may also just be finishing its own step. Two ranks that each took that for a stall would
/// step in turn for ever, so the patience grows with every stall, until it is longer than a step.
class Pacer {
 public:
  static constexpr int longest_stride = 4096;

  /// How many calls to let through now, if any. A peer has been at work since its last step began, at `peer_since`.
  int calls(Time drained_since, Time peer_since, Time now) {
    if (now < drained_since + rest) return 0;
    if (peer_since != followed_) {
      if (now < peer_since + patience_) return 0;
      followed_ = peer_since;
      patience_ = std::min<Duration>(patience_ * 3 / 2, std::chrono::seconds{1});
      stride_ = 0;
    }
    // It overshoots by at most half the way, so ranks close in on a gap between two collectives.
    return stride_ = std::min(stride_ * 3 / 2 + 1, longest_stride);
  }

 private:
  /// For the peer to notice that it is free.
  static constexpr Duration rest = std::chrono::milliseconds{4};

  Duration patience_ = 2 * rest;
  Time followed_{};
  int stride_ = 0;
};

}  // namespace pagewell::turns
