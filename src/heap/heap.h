// The heap of one device. docs/architecture.md defines the words and follows one allocation through it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/error.h"
#include "driver/driver.h"
#include "heap/budget.h"
#include "heap/stats.h"
#include "heap/types.h"

namespace pagewell {

struct HeapState;

/// Any thread may call any method. A call that throws `Error` has lost nothing, and the heap goes on working.
class Heap {
 public:
  explicit Heap(std::unique_ptr<Driver> driver);
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  /// Waits for the device and gives everything back, live blocks too.
  ~Heap();

  [[nodiscard]] Driver& driver() const;

  // Blocks

  /// The block is ready for work queued on the request's stream from now on. Size zero gives address zero.
  /// `Code::out_of_memory` explains itself, and leaves blocks as they were. Held bytes change only if giving unused
  /// memory back was worth a try.
  Address allocate(const Request& request);
  /// The same at `address`, which must be free, held, and last used for the same stream and pool.
  Address allocate_at(const Request& request, Address address);
  /// Work already queued on the block's stream may go on using it. Returns the rounded size, or zero if no owned
  /// block starts at `address`.
  Bytes free(Address address) noexcept;
  /// `free` for a caller that never frees twice, and faster among very many blocks. There it takes any address among
  /// the heap's own on trust, and the next few blocks may not get that address. False if the block is not this heap's.
  bool drop(Address address) noexcept;
  /// Keeps the block, once freed, until the work then queued on `stream` has finished. `owner` drives the stream's
  /// device and outlives this heap. False if no owned block starts at `address`.
  bool record_stream(Address address, StreamRef stream, Driver& owner);
  /// The owned block that starts at `address`.
  [[nodiscard]] std::optional<Block> find(Address address) const;

  /// Keeps the pages of the owned block that covers `address` in place, and the block from reuse, until `end_lease`.
  /// Meanwhile its region refuses to pause, naming `holder`. Empty if there is no such block; `Code::wrong_state` if it
  /// is paused or spilled.
  std::optional<Lease> lease(Address address, std::string holder);
  /// The holder's work on the block has finished.
  void end_lease(LeaseId id) noexcept;

  // Memory

  /// Waits for the device, then gives back idle pages and what released pools left. Does nothing during a capture.
  void trim();
  /// Gives back the pages that are idle now, once the device has finished the work queued so far. It never waits for
  /// that, nor acts during a capture: call it again until it returns true.
  bool spare_idle();
  /// The most that the heap may hold from now on. Empty: whatever the device gives.
  void set_limit(std::optional<Bytes> limit);
  [[nodiscard]] std::optional<Bytes> limit() const;
  /// Lets blocks outside pools use up to `limit` of host memory where they would otherwise fail. Zero: none.
  /// `notify` runs under the heap's lock after a block has got host pages.
  void set_spill_limit(Bytes limit, void (*notify)(const Driver&) = nullptr);
  /// Makes one idle host page ahead of need, without holding the lock meanwhile. False if the host pages would
  /// then pass `wanted` or the spill limit.
  bool stock_host_page(Bytes wanted);
  /// Gives idle host pages back. `trim` keeps them, since they are slow to make and are not the device's.
  void release_host_pages();
  /// Null for none. It outlives its use, and is asked at once for what the heap holds: `Code::out_of_memory` if it
  /// refuses.
  void set_budget(Budget* budget);
  /// Lets device number `peer` use all present and future pages.
  void grant(int peer);

  // Private pools. Blocks of a pool share pages with no others, and those pages stay at their addresses, with or
  // without blocks, until the last reference goes: a captured graph has the addresses baked in.

  /// Adds a reference, creating the pool if need be. `source` counts only then.
  void acquire_pool(PoolId id, std::shared_ptr<SegmentSource> source = nullptr);
  /// Drops a reference. Calls no driver, so it is safe in destructors and during a capture.
  void release_pool(PoolId id);
  /// Zero for an unknown pool.
  [[nodiscard]] int pool_references(PoolId id) const;
  /// Whether general requests may use the pool's free space rather than fail.
  void lend_pool(PoolId id, bool lend);
  /// From now on, each segment from the pool's source holds one block at a time.
  void keep_segments_whole(PoolId id);
  /// The pool's owned blocks, by address.
  [[nodiscard]] std::vector<Block> pool_blocks(PoolId id) const;
  /// Frees every block of the pool, then makes `blocks`, an earlier `pool_blocks`, owned again. Returns the freed.
  std::vector<Address> restore_pool(PoolId id, std::span<const Block> blocks);

  // From the first `begin_capture` to the last `end_capture` the heap makes no event call.

  void begin_capture();
  void end_capture();
  /// Runs `step` unless a capture is under way, and lets none begin meanwhile. It does not take the heap's lock.
  bool between_captures(const std::function<void()>& step);

  // Looking

  [[nodiscard]] Stats stats() const;
  [[nodiscard]] std::map<RegionId, RegionStats> region_stats() const;
  void reset_peaks();
  void reset_totals();
  /// Calls `look` with the segments, by address, under the lock: no change falls between them and what it reads.
  void inspect(const std::function<void(std::vector<Segment>)>& look) const;
  /// One observer at a time, or null. It outlives its use.
  void observe(Observer* observer);
  /// Checks every invariant, slowly. Throws `Code::internal`.
  void check() const;

  /// Holds every other call off, as `fork` needs.
  void lock();
  void unlock();

 private:
  friend class Suspension;

  std::unique_ptr<HeapState> state_;
};

}  // namespace pagewell
