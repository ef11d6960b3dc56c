// How much memory the heap may hold: within the process's limit, its budget, a request's margin and the device.
#pragma once

#include <atomic>
#include <optional>

#include "driver/driver.h"
#include "pages/budget.h"
#include "pages/stats.h"
#include "pages/turns.h"

namespace pagewell {

/// How much more each bound would give.
struct Room {
  static constexpr Bytes unbounded{~std::uint64_t{0} / 2};

  Bytes limit = unbounded;
  Bytes budget = unbounded;
  Bytes device = unbounded;  // Less the margin.
  Bytes margin{};

  [[nodiscard]] Bytes least() const { return std::min({limit, budget, device}); }
};

class Quota {
 public:
  Quota(HeapLock& lock, Driver& driver, Stats& stats);

  // Settings

  void set_limit(std::optional<Bytes> limit) PAGEWELL_LOCKED { limit_ = limit; }
  [[nodiscard]] std::optional<Bytes> limit() const PAGEWELL_LOCKED { return limit_; }
  /// Zero: the heap does not spill.
  void set_spill_limit(Bytes limit);
  [[nodiscard]] Bytes spill_limit() const { return spill_limit_; }
  [[nodiscard]] Bytes device_total() const { return device_total_; }
  [[nodiscard]] Bytes largest_block() const { return device_total_ + spill_limit(); }
  /// Moves what is held to the new budget, or throws `Code::out_of_memory`.
  void set_budget(Budget* budget) PAGEWELL_IN_TURN;
  [[nodiscard]] Budget* budget() const { return budget_; }
  /// Null unless the heap takes turns. It outlives its use.
  void set_turns(Turns* turns) { turns_ = turns; }
  [[nodiscard]] Turns* turns() const { return turns_; }

  /// While it is on, neither the limit nor the budget refuses. What the budget would have refused is not in the ledger,
  /// and is the first to be refunded.
  void allow_overdraft(bool on) PAGEWELL_IN_TURN { may_overdraw_ = on; }

  // Room

  /// By the limit and the budget. Asking the device is slower, and it refuses by itself.
  Room room() PAGEWELL_LOCKED;
  Room room_on_device(Bytes margin = {}) PAGEWELL_LOCKED;
  /// By the limit and the budget's cap: what no other program could raise.
  Bytes room_under_caps() PAGEWELL_LOCKED;
  /// How many pages of `size`, new or idle, a block that spills may still get from the device.
  std::size_t pages_left(Bytes size, Bytes margin) PAGEWELL_LOCKED;
  /// Says why `room` lacks `size`. It completes "Tried to allocate 2 GiB, but ...".
  Error refusal(const Room& room, Bytes size) PAGEWELL_LOCKED;

  /// Comes before memory is obtained, and `refund` after it has gone back or was not to be had.
  void charge(Bytes size) PAGEWELL_IN_TURN;
  void refund(Bytes size) noexcept PAGEWELL_IN_TURN;
  void refund_external(Bytes size) noexcept PAGEWELL_IN_TURN;
  /// The two halves of those, for pages that are out: they count against the limit, and not in the budget.
  void charge_limit(Bytes size) noexcept PAGEWELL_IN_TURN { charged_ += size; }
  void refund_limit(Bytes size) noexcept PAGEWELL_IN_TURN { charged_ -= size; }
  bool charge_budget(Bytes size) PAGEWELL_IN_TURN;
  void refund_budget(Bytes size) noexcept PAGEWELL_IN_TURN;
  void count_held(bool small, Bytes size) noexcept PAGEWELL_LOCKED;
  void count_returned(bool small, Bytes size) noexcept PAGEWELL_LOCKED;
  [[nodiscard]] Bytes held() const PAGEWELL_LOCKED { return Bytes{stats_->held_bytes.all.current}; }

  // How many idle pages to keep

  /// What the heap may hold before it would rather move an idle page than make one. `block` is about to become live.
  [[nodiscard]] Bytes allowance(Bytes block) const PAGEWELL_LOCKED;
  /// The same before it would release idle pages to make others: no less than it has once needed.
  [[nodiscard]] Bytes ceiling(Bytes block) const PAGEWELL_LOCKED { return std::max(allowance(block), peak_needed_); }
  void note_live() PAGEWELL_LOCKED { peak_live_ = std::max(peak_live_, resident_live()); }
  void note_needed(Bytes size) PAGEWELL_LOCKED { peak_needed_ = std::max(peak_needed_, size); }
  void forget_peaks() PAGEWELL_LOCKED { peak_live_ = peak_needed_ = 0_B; }

 private:
  [[nodiscard]] Bytes resident_live() const PAGEWELL_LOCKED {
    return excess(Bytes{stats_->live_bytes.all.current}, stats_->paused_bytes);
  }

  HeapLock* lock_;
  Driver* driver_;
  Capabilities capabilities_;
  Stats* stats_;
  const Bytes device_total_;
  std::atomic<Bytes> spill_limit_{};
  std::atomic<Budget*> budget_{nullptr};
  std::atomic<Turns*> turns_{nullptr};
  std::optional<Bytes> limit_ PAGEWELL_RECORD;
  Bytes charged_ PAGEWELL_RECORD{};  // What is held, and what is being obtained.
  Bytes overdraft_ PAGEWELL_RECORD{};
  bool may_overdraw_ PAGEWELL_RECORD = false;
  Bytes peak_live_ PAGEWELL_RECORD{};
  Bytes peak_needed_ PAGEWELL_RECORD{};
};

}  // namespace pagewell
