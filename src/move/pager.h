// Pages a heap out and in while its process is stopped.
//
// A page that is out keeps its record, its slot and its addresses, and lacks only its memory. So to the rest of the
// heap nothing has happened: blocks are freed and warm ones made meanwhile, and held bytes stay. The heap's calls that
// would need the memory wait at its barrier, as the program's work waits at the gate.
#pragma once

#include <functional>
#include <set>
#include <unordered_map>

#include "base/barrier.h"
#include "move/swap.h"
#include "pages/reclaimer.h"

namespace pagewell {

/// One thread uses it. Unless a method says otherwise, the barrier is shut and quiet, and the process's devices have
/// finished their work and get no more.
class Pager {
 public:
  /// The pages that other processes have mapped. It runs under the bookkeeping lock.
  using Leased = std::function<std::set<const Page*>()>;

  struct Figures {
    Bytes movable{};  // On the device, and able to leave it.
    Bytes fixed{};    // On the device, and not.
    Bytes out{};
    Bytes on_host{};  // In host pages, idle ones too.
  };

  Pager(HeapLock& lock, Driver& driver, PageTable& table, Reclaimer& reclaimer, Quota& quota, Fences& fences,
        Captures& captures, Stats& stats, Leased leased);

  // At any time

  Barrier& barrier() { return barrier_; }
  /// Counting what is fixed takes long, so that figure may be a moment old.
  Figures figures() PAGEWELL_UNLOCKED;
  /// What the device and the budget would give now.
  Bytes room() PAGEWELL_UNLOCKED;
  /// About how much one `page_in` takes.
  [[nodiscard]] Bytes step_in() const;
  [[nodiscard]] Bytes headroom() const { return headroom_for_driver(quota_->device_total()); }
  /// What the process's own limit and cap would, if nobody else held anything.
  Bytes room_under_caps() PAGEWELL_UNLOCKED;
  /// Whether the device has finished the work that was queued at the first call since one that returned true, or since
  /// `forget_mark`. False during a capture.
  bool device_finished() PAGEWELL_UNLOCKED;
  void forget_mark() { mark_.reset(); }
  /// Gives back the host memory and the disk space of the copies. No page is out.
  void drop_copies() noexcept;

  // While the process is stopped. Each step takes milliseconds, and after a failure the next one carries on.

  /// A step towards having no more than `level` movable. False if there was nothing left to do.
  bool page_out(Bytes level, const SwapPlace& place) PAGEWELL_UNLOCKED;
  /// The same for all host pages, which then return as the device's.
  bool page_out_host_pages(const SwapPlace& place) PAGEWELL_UNLOCKED;
  /// Starts to bring a few pages back into `tier`. False if none is left, or none fits.
  bool page_in(Tier tier) PAGEWELL_UNLOCKED;
  /// Completes those. True if no page is out, and then the process may run. `Code::damaged` is final.
  bool finish_page_in() PAGEWELL_UNLOCKED;
  /// Gives up the pages whose blocks have all been freed, and their contents.
  void drop_freed() PAGEWELL_UNLOCKED;
  /// Comes before the process runs again.
  void forget_contents() { contents_.clear(); }

  /// The bytes that have left and returned since the last call.
  Counters take_counters() { return std::exchange(counters_, {}); }

 private:
  struct Candidate {
    Page* page;
    LivePage live;
  };

  std::vector<Candidate> candidates(Tier tier) PAGEWELL_UNLOCKED;
  void learn_contents(std::span<const Candidate> all);
  bool move_out(Tier tier, Bytes amount, const SwapPlace& place) PAGEWELL_UNLOCKED;
  void take_away(std::span<const Candidate> leaving) PAGEWELL_UNLOCKED;
  Bytes count_fixed() PAGEWELL_LOCKED;
  void abandon_arrivals() noexcept;

  HeapLock* lock_;
  Driver* driver_;
  PageTable* table_;
  Reclaimer* reclaimer_;
  Quota* quota_;
  Fences* fences_;
  Captures* captures_;
  Stats* stats_;
  Leased leased_;
  Barrier barrier_;

  Swap& swap();
  std::optional<Swap> swap_;  // Some drivers have no copier.
  std::unordered_map<const Page*, Fingerprint> contents_;
  std::set<Page*> arriving_;
  std::optional<Epoch> mark_;
  Bytes fixed_{};
  std::chrono::steady_clock::time_point fixed_until_{};
  std::optional<std::uint64_t> blocks_at_drop_;  // How many had ever ended.
  Counters counters_;
};

}  // namespace pagewell
