// Tells the observer, if there is one, what changes.
#pragma once

#include <vector>

#include "place/arena.h"

namespace pagewell {

class Journal {
 public:
  void observe(Observer* observer) { observer_ = observer; }
  [[nodiscard]] bool observed() const { return observer_ != nullptr; }

  void tell(Change::Kind kind, Range range, const Arena& arena) const noexcept {
    if (!observed()) return;
    observer_->changed({.kind = kind,
                        .range = range,
                        .stream = arena.stream,
                        .pool = arena.pool,
                        .by_pause = arena.residence->paused});
  }

  /// Notes that held memory is now shown at `to` rather than `from`. Either may be empty. `flush` tells it.
  void move(Site from, Site to) noexcept {
    if (observed()) [[unlikely]] {
      note_move(from, to);
    }
  }
  /// Tells the moves in as few changes as it can, departures first, so that no sum passes the held bytes.
  void flush() noexcept {
    if (observed()) [[unlikely]] {
      tell_moves();
    }
  }

  /// A block may share its end slots with blocks of another view, where the page is shown. While it lives, its own
  /// bytes of those pages are shown at its own addresses.
  void show_block(const Span& block) const noexcept;
  void hide_block(const Span& block) const noexcept;
  /// The history has no way to say that a page left from under a block, so a pause hides the blocks, as if freed.
  void hide_blocks(const Arena& arena) const noexcept;
  void show_blocks(const Arena& arena) const noexcept;
  /// Tells it of every page that is shown in the arena.
  void tell_pages(Change::Kind kind, Arena& arena) const noexcept;

 private:
  void note_move(Site from, Site to) noexcept;
  void tell_moves() noexcept;

  Observer* observer_ = nullptr;
  std::vector<Site> departures_;
  std::vector<Site> arrivals_;
};

/// Calls `visit(view, offset, size)` for each end of `block` that lies in a page shown in another view.
template <class Visit>
void for_each_guest_part(const Span& block, Visit visit) {
  if (block.extent->views.size() == 1) return;
  for_each_slot(block, [&](const Extent& extent, std::uint32_t slot) {
    const std::uint32_t view = extent.slots[slot].view;
    if (view == block.view) return;
    const Bytes start = std::max(block.offset, extent.page_size() * slot);
    visit(view, start, std::min(block.end(), extent.page_size() * (slot + 1U)) - start);
  });
}

}  // namespace pagewell
