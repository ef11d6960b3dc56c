// Host pages that are made ahead of a spill, since each is slow to make.
#pragma once

#include <chrono>
#include <optional>
#include <utility>

#include "heap/heap.h"

namespace pagewell {

/// It starts at half the budget, because programs take the last quarter within milliseconds. A program that does not
/// fit shows that in its first steps, so the pages go back if a minute passes with no spill. One thread uses it.
class HostStock {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit HostStock(Heap& heap) : heap_{&heap} {}

  /// `stats` are the heap's, and `budget` is zero if it has none.
  void review(const Stats& stats, Bytes budget, Time now) {
    if (expiry_) {
      if (now < *expiry_) return;
      wanted_ = 0_B;  // It may still be growing, if its thread was held up.
      if (stats.spilled_bytes.peak == 0 && stats.host_held_bytes != 0_B) heap_->release_host_pages();
      return;
    }
    const bool slow_to_make = !heap_->driver().capabilities().overcommits;
    if (!slow_to_make || budget == 0_B || Bytes{stats.held_bytes.all.current} < budget / 2) return;
    wanted_ = budget / 7;  // Enough to run in 0.9 times the live peak.
    expiry_ = now + std::chrono::minutes{1};
    if (!grow() && stats.host_held_bytes == 0_B) expiry_.reset();  // Spilling is off, but may be turned on later.
  }

  /// Makes one page, if one is due, and says whether it did. A failure ends the growth.
  bool grow() {
    const Bytes wanted = std::exchange(wanted_, 0_B);
    if (wanted != 0_B && heap_->stock_host_page(wanted)) wanted_ = wanted;
    return wanted_ != 0_B;
  }

 private:
  Heap* heap_;
  Bytes wanted_{};              // Zero unless it is growing.
  std::optional<Time> expiry_;  // Empty until it has begun, which it does once.
};

}  // namespace pagewell
