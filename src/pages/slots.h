// The states of slots, and so of the pages in them. Nothing else changes a slot, and nothing here calls the driver.
//
//     empty <-> in transit -> resident -> empty, when its last user goes
//                  ^  |          |
//                  |  v          v
//                  saved <-------+
//
// An empty or a resident slot can also be split, and is empty again once all its pieces are.
#pragma once

#include <optional>

#include "pages/fences.h"
#include "pages/idle_pages.h"
#include "pages/journal.h"
#include "pages/quota.h"

namespace pagewell {

inline SlotId slot_id(const Extent& extent, std::uint32_t slot) {
  return {.extent = extent.serial, .offset = extent.page_size() * slot};
}

class Slots {
 public:
  Slots(IdlePages& idle, Quota& quota, Fences& fences, Journal& journal, Stats& stats)
      : idle_{&idle}, quota_{&quota}, fences_{&fences}, journal_{&journal}, stats_{&stats} {}

  /// The stream that may have the pages of the arena's freed blocks at once.
  static Stream stream_of(const Arena& arena) { return arena.keeps_pages() ? no_stream : arena.stream; }
  /// Whether work queued on `stream` from now on may use the page, which is not busy.
  [[nodiscard]] bool in_order(const Page& page, Stream stream) const {
    return (page.stream == stream && stream != no_stream) || fences_->passed(page.last_use);
  }

  // The warm path

  /// Counts a block into the slots under it, and returns the view that it must use, if one needs no driver call.
  std::optional<std::uint16_t> try_attach(Extent& extent, Bytes offset, Bytes size) noexcept PAGEWELL_LOCKED {
    const SlotRange range = extent.slots_under(offset, size);
    if (range.first == range.last && extent.backed(range.first)) {
      Slot& slot = extent.slots[range.first];
      ++slot.users;
      return slot.view;
    }
    return try_attach_pages(extent, offset, size);
  }
  [[nodiscard]] bool ready(Extent& extent, std::uint32_t view, Bytes offset, Bytes size) noexcept PAGEWELL_LOCKED;
  /// Counts a block into slots that are `ready`.
  void attach(Extent& extent, std::uint32_t view, Bytes offset, Bytes size) noexcept PAGEWELL_LOCKED;
  void detach(const Span& block) noexcept PAGEWELL_LOCKED;

  /// The arena has no block, and no work uses its addresses.
  void change_stream(Arena& arena, Stream stream) noexcept PAGEWELL_LOCKED;

  /// Starts a search, within which `choose` succeeds once a page.
  void begin_search() PAGEWELL_LOCKED { ++search_; }
  bool choose(Page& page) const PAGEWELL_LOCKED { return std::exchange(page.search, search_) != search_; }

  // Getting pages, in the turn

  /// Makes the extent's records reach `slot`.
  static void reach(Extent& extent, std::uint32_t slot) PAGEWELL_LOCKED;
  /// Keeps the slots as they are, whatever blocks are freed, until `let_go`.
  static void hold(Extent& extent, SlotRange range) noexcept PAGEWELL_LOCKED;
  void let_go(Extent& extent, SlotRange range) noexcept PAGEWELL_LOCKED;
  /// Until they are empty, the block's slots are neither split nor evicted.
  static void mark_shared(const Span& block) noexcept PAGEWELL_LOCKED;
  /// Keeps the warm path from those of the held slots that have no page, until `end_transit` or `cancel_transit`.
  static void begin_transit(Extent& extent, SlotRange range) noexcept PAGEWELL_IN_TURN;
  /// Each takes the page that `view` maps there.
  void end_transit(Extent& extent, std::uint32_t view, SlotRange range) noexcept PAGEWELL_IN_TURN;
  static void cancel_transit(Extent& extent, SlotRange range) noexcept PAGEWELL_IN_TURN;

  // Splitting, in the turn

  /// Gives the extent a fine twin whose records reach all pieces of `slot`.
  static void prepare_split(Extent& extent, std::uint32_t slot, Bytes small_page) PAGEWELL_IN_TURN;
  /// For slots with no page and no user. While they are in transit, the warm path keeps away.
  static void set_state(Extent& extent, SlotRange range, Slot::State state) noexcept PAGEWELL_IN_TURN;
  /// Takes the page from a held slot, and returns it in transit. `finish_split` must follow under the same lock.
  Page& begin_split(Extent& extent, std::uint32_t slot) noexcept PAGEWELL_IN_TURN;
  /// Moves the slot's blocks to the pieces, whose pages are mapped in `view`.
  void finish_split(Extent& extent, std::uint32_t slot, std::uint32_t view) noexcept PAGEWELL_IN_TURN;

  /// Idle pages are dated by this table's clock from now on.
  void date_by(const UseTable* uses) PAGEWELL_LOCKED { uses_ = uses; }

  // Giving pages up

  /// Takes the page from a held slot, and returns it in transit. No work uses it any more.
  Page& save(Extent& extent, std::uint32_t slot) noexcept PAGEWELL_IN_TURN;
  /// Empties the slots that only their pool kept.
  void empty_unused(Arena& arena) noexcept PAGEWELL_LOCKED;

  /// Whether a saved slot has lost its last block since `take_emptied`.
  [[nodiscard]] bool any_emptied() const PAGEWELL_LOCKED { return any_emptied_; }
  std::vector<std::pair<RegionId, SlotId>> take_emptied() noexcept PAGEWELL_LOCKED {
    any_emptied_ = false;
    return std::exchange(emptied_, {});
  }

  /// Counts memory into or out of an arena.
  void count_backed(Arena& arena, Bytes size) noexcept PAGEWELL_LOCKED;
  void count_unbacked(Arena& arena, Bytes size) noexcept PAGEWELL_LOCKED;

 private:
  std::optional<std::uint16_t> try_attach_pages(Extent& extent, Bytes offset, Bytes size) noexcept PAGEWELL_LOCKED;
  bool run_ready(const Extent& extent, std::uint32_t view, SlotRange range) noexcept PAGEWELL_LOCKED;
  void settle(Site site) noexcept PAGEWELL_LOCKED;
  void remove_user(Extent& extent, std::uint32_t index) noexcept PAGEWELL_LOCKED;
  void empty(Extent& extent, std::uint32_t index) noexcept PAGEWELL_LOCKED;
  Page& take_page(Extent& extent, std::uint32_t index) noexcept PAGEWELL_LOCKED;
  void count_restored(const Extent& extent) noexcept PAGEWELL_LOCKED;

  IdlePages* idle_;
  Quota* quota_;
  Fences* fences_;
  Journal* journal_;
  Stats* stats_;
  const UseTable* uses_ PAGEWELL_RECORD = nullptr;
  std::uint64_t search_ PAGEWELL_RECORD = 0;
  bool any_emptied_ PAGEWELL_RECORD = false;
  std::vector<std::pair<RegionId, SlotId>> emptied_ PAGEWELL_RECORD;
};

}  // namespace pagewell
