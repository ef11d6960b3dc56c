// Replaces the memory under live blocks, at the same addresses and with the same contents: a large page by small ones,
// a page of the device's by a host page, or back.
//
// It works while no call can queue work and the device has none. A page keeps its record, and gets the memory of a
// spare one. The device's page of the two is mapped at scratch addresses for the copy, since a host page takes ten
// times as long to map. Neighbouring pages are mapped and unmapped together, since each call has a cost of its own.
#pragma once

#include <deque>

#include "move/host_copies.h"
#include "move/tiering.h"
#include "pages/picker.h"
#include "pages/slots.h"

namespace pagewell {

/// All that can be refused comes before a page loses a mapping, and such a refusal only leaves the page as it was.
/// From then on the driver is asked until it agrees.
class Relocator {
 public:
  /// It would not, so the addresses of live blocks have no memory.
  struct Lost : Error {
    explicit Lost(const Error& cause) : Error{Code::damaged, cause.what()} {}
  };

  Relocator(HeapLock& lock, Driver& driver, PageTable& table, IdlePages& idle, Picker& picker, Slots& slots,
            HostCopies& copies, Quota& quota, Fences& fences, Stats& stats);

  /// The pages' arenas take no new block meanwhile. Returns the bytes that moved, and throws only `Lost`. `now` dates
  /// the evictions.
  Counters carry_out(const Moves& moves, UseTable::Time now) PAGEWELL_IN_TURN;

 private:
  /// A page whose contents are on their way between its old memory and its new.
  struct Transfer {
    Page* page = nullptr;
    Page* spare = nullptr;
    UseTable::Use use;
    Range home;
    Address scratch{};
    std::optional<Fingerprint> contents{};  // Of a page that has arrived.
  };
  /// A batch. Its pages have one size, and lie end to end at their scratch addresses.
  using Transfers = std::vector<Transfer>;

  template <class Call>
  auto ask(const Call& call) PAGEWELL_IN_TURN;
  template <class Call>
  void insist(const Call& call) PAGEWELL_IN_TURN;

  void drop_needless_mappings(const PageUse& one) PAGEWELL_IN_TURN;

  std::vector<PageUse> split(const PageUse& one) PAGEWELL_IN_TURN;
  std::list<Page> make_pieces(const PageUse& one) PAGEWELL_IN_TURN;
  void fill_pieces(const std::list<Page>& pieces) PAGEWELL_IN_TURN;
  void map_pieces(const std::list<Page>& pieces, std::size_t site) PAGEWELL_IN_TURN;

  std::deque<PageUse> evict_to_copies(std::span<const PageUse> out) PAGEWELL_IN_TURN;
  void note_evicted(const Transfer& transfer) PAGEWELL_IN_TURN;
  void note_contents(Transfers& arrived) PAGEWELL_IN_TURN;
  void swap_tiers(std::deque<PageUse> out, std::deque<PageUse> in) PAGEWELL_IN_TURN;
  Transfers begin_transfers(std::deque<PageUse>& pages, bool more_room_comes) PAGEWELL_IN_TURN;
  void queue_copies(const Transfers& leaving, const Transfers& arriving) PAGEWELL_IN_TURN;
  void finish_copies(const Transfers& leaving, const Transfers& arriving) PAGEWELL_IN_TURN;
  void remap(std::span<const Transfer> transfers) PAGEWELL_IN_TURN;
  void end_transfers(const Transfers& transfers) PAGEWELL_IN_TURN;
  void count_as_device(std::span<const PageUse> pages) PAGEWELL_IN_TURN;
  void release_spares() noexcept PAGEWELL_IN_TURN;

  HeapLock* lock_;
  Driver* driver_;
  Capabilities capabilities_;
  PageTable* table_;
  IdlePages* idle_;
  Picker* picker_;
  Slots* slots_;
  HostCopies* copies_;
  Quota* quota_;
  Fences* fences_;
  Stats* stats_;

  // Of the call under way.
  std::vector<Address> free_scratch_;  // Each has room for a batch.
  UseTable::Time now_ = 0;
  Counters moved_;
  bool all_queued_ = true;
};

}  // namespace pagewell
