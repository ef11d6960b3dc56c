// The occasions on which pages move under a running program: a shortage, a use of a host page, and room to spare. For
// each it asks `Tiering`, and if that finds anything to do, stops the process and has `Relocator` do it.
#pragma once

#include <atomic>
#include <chrono>

#include "move/mover.h"
#include "move/relocator.h"

namespace pagewell {

/// Any thread may call, with neither lock of the heap and outside its barrier. Where the driver has no safe point, only
/// `unspill` does anything. If the driver fails in mid-move and keeps failing, a call throws `Code::damaged`, and so
/// does all later use of the device.
class Balancer {
 public:
  using Clock = std::chrono::steady_clock;

  Balancer(HeapLock& lock, Driver& driver, Lanes& lanes, IdlePages& idle, Slots& slots, Mover& mover,
           Relocator& relocator, HostCopies& copies, Quota& quota, Fences& fences, Captures& captures, Stats& stats,
           Barrier& barrier);

  /// Lists those of all the devices behind the same door, with no lock. A copy that is queued on one may write to
  /// another's pages. It is set before any other call.
  using Siblings = std::function<std::vector<const Balancer*>()>;
  void set_siblings(Siblings siblings) { siblings_ = std::move(siblings); }
  /// Starts to record uses, as spilling needs.
  void follow_uses() PAGEWELL_UNLOCKED;

  /// Frees that much of the device, or for a request that may spill what it can. It waits for the device. False if it
  /// did nothing.
  bool make_room(Tiering::Shortage shortage) PAGEWELL_UNLOCKED;
  /// Splits sparse pages, since a neighbour is short of room.
  void compact() PAGEWELL_UNLOCKED;
  /// A new block has host pages.
  void note_spill(Range block) PAGEWELL_UNLOCKED;
  /// A call that names a block with host pages is about to queue its work.
  void note_use() PAGEWELL_UNLOCKED;
  /// Brings back what fits into room that has gone unused for a while. One thread calls it, several times a second.
  void review(Clock::time_point now) PAGEWELL_UNLOCKED;
  /// Copies a few cold pages to idle host pages, and stops nothing. The thread that calls `review` calls it as often.
  void copy_ahead(Clock::time_point now) PAGEWELL_UNLOCKED;
  /// `copy_ahead` holds pages that may be needed at the limit. This waits for it to let go, and then keeps it away.
  class NoCopies {
   public:
    explicit NoCopies(Balancer& balancer) PAGEWELL_UNLOCKED : balancer_{&balancer} {
      ++balancer.copies_forbidden_;
      balancer.copying_.wait(true);
    }
    NoCopies(const NoCopies&) = delete;
    NoCopies& operator=(const NoCopies&) = delete;
    ~NoCopies() { --balancer_->copies_forbidden_; }

   private:
    Balancer* balancer_;
  };
  /// Brings the blocks in this range to the device, if need be in place of others.
  /// Unless it `drains`, it waits for queued work only for a limited time, since that may wait for the caller.
  void recall(Range range, bool drains) PAGEWELL_UNLOCKED;
  /// Brings back all that fits, and returns the bytes left on the host. Without a safe point, the caller vouches that
  /// no other thread uses spilled blocks meanwhile.
  Bytes unspill() PAGEWELL_UNLOCKED;

 private:
  struct Occasion {
    /// It runs under the bookkeeping lock, once before the stop and again within it.
    std::function<Moves(Tiering::Pages pages, Bytes room)> choose;
    bool required = false;  // It waits for other moves, and if it `drains` for the device with the gate still open.
    bool drains = true;
    bool vouched = false;
    bool only_splits = false;
    Range wanted{};
  };
  enum class Result : std::uint8_t { nothing_to_do, done, busy, no_standstill };

  Result run(const Occasion& occasion) PAGEWELL_UNLOCKED;
  Result try_once(const Occasion& occasion, Door* door) PAGEWELL_UNLOCKED;
  Moves choose(const Occasion& occasion) PAGEWELL_LOCKED;
  Result relocate(const Occasion& occasion, Door* door) PAGEWELL_UNLOCKED;
  Survey survey(const Occasion& occasion) PAGEWELL_LOCKED;
  std::vector<Vacancy> vacancies(Bytes room) PAGEWELL_LOCKED;
  [[nodiscard]] std::vector<Fences*> all_fences() const;
  Bytes spilled() PAGEWELL_UNLOCKED;
  [[nodiscard]] UseTable::Time time() const;

  HeapLock* lock_;
  Driver* driver_;
  Capabilities capabilities_;
  Lanes* lanes_;
  IdlePages* idle_;
  Slots* slots_;
  Mover* mover_;
  Relocator* relocator_;
  HostCopies* copies_;
  Quota* quota_;
  Fences* fences_;
  Captures* captures_;
  Stats* stats_;
  Barrier* barrier_;
  Siblings siblings_;
  std::atomic<UseTable*> uses_{nullptr};

  Tiering tiering_ PAGEWELL_RECORD;
  std::vector<Range> watched_ PAGEWELL_RECORD;
  UseTable::Time uses_seen_ PAGEWELL_RECORD = 0;  // Those up to then have been answered.
  // A heap that goes on spilling looks for room less and less often, while it finds none.
  unsigned shortages_to_skip_ PAGEWELL_RECORD = 0;
  unsigned shortages_between_looks_ PAGEWELL_RECORD = 0;
  std::atomic<Clock::time_point> uses_paid_until_{};

  /// The stretch of time over which `review` watches the room.
  struct Window {
    Clock::time_point end;
    UseTable::Time start = 0;
    std::uint64_t shortages = 0;
    Clock::duration length = std::chrono::seconds{1};
    bool follows_return = false;
  };
  std::optional<Window> window_;
  Clock::time_point next_copy_{};
  std::atomic<bool> copying_{false};
  std::atomic<int> copies_forbidden_{0};
};

}  // namespace pagewell
