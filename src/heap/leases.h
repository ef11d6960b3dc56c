// Blocks that another process has mapped. A leased block keeps its slots, so their pages stay where they are.
#pragma once

#include <map>
#include <set>
#include <string>

#include "heap/blocks.h"
#include "place/lanes.h"

namespace pagewell {

class Leases {
 public:
  /// It is set in the serial of a lease on a pool's pages, and in no block's.
  static constexpr std::uint64_t pool_mark = std::uint64_t{1} << 63U;

  Leases(Lanes& lanes, Blocks& blocks, Slots& slots) : lanes_{&lanes}, blocks_{&blocks}, slots_{&slots} {}

  /// The owned block that covers `address`, or null.
  Span* block_around(Address address) PAGEWELL_LOCKED;
  /// `Code::wrong_state` if the block is paused or spilled. It is not moving.
  Lease begin(Span& block, std::string holder) PAGEWELL_LOCKED;
  /// The same for a run of a pool's pages, whatever blocks are in it.
  Lease begin(const SiteRun& run, std::string holder) PAGEWELL_LOCKED;
  /// A lease that only keeps the block where it is. The block is owned, or has another lease.
  LeaseId hold(Span& block, std::string holder) PAGEWELL_LOCKED;
  void end(LeaseId id) noexcept PAGEWELL_LOCKED;

  /// Who has leases in the region, for a message. Empty if nobody has.
  [[nodiscard]] std::string holders(RegionId region) const PAGEWELL_LOCKED;
  /// Of the leases on blocks.
  [[nodiscard]] std::size_t size() const PAGEWELL_LOCKED;
  [[nodiscard]] std::set<const Page*> pages() const PAGEWELL_LOCKED;
  /// How many leases on a pool's pages hold the slot.
  [[nodiscard]] std::uint32_t holds_on(const Extent& extent, std::uint32_t slot) const PAGEWELL_LOCKED;

 private:
  struct Record {
    Extent* extent;
    Span* block;      // Null for a pool's pages,
    SlotRange slots;  // which are these.
    std::string holder;
  };

  Lanes* lanes_;
  Blocks* blocks_;
  Slots* slots_;
  std::map<LeaseId, Record> leases_ PAGEWELL_RECORD;
  std::uint64_t made_ PAGEWELL_RECORD = 0;
};

}  // namespace pagewell
