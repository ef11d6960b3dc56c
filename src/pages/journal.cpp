#include "pages/journal.h"

#include "base/error.h"
#include "pages/page.h"

namespace pagewell {

void Journal::note_move(Site from, Site to) noexcept {
  attempt([&] {
    if (from.extent != nullptr) departures_.push_back(from);
    if (to.extent != nullptr) arrivals_.push_back(to);
  });
}

void Journal::tell_moves() noexcept {
  const auto tell_all = [this](Change::Kind kind, std::vector<Site>& sites) {
    attempt([&] {  // Out of host memory, the history misses these changes.
      for (const SiteRun& run : runs_of(sites)) tell(kind, run.range(), *run.first.extent->arena);
    });
    sites.clear();
  };
  tell_all(Change::Kind::unmapped, departures_);
  tell_all(Change::Kind::mapped, arrivals_);
}

void Journal::show_block(const Span& block) const noexcept {
  const Extent& extent = *block.extent;
  for_each_guest_part(block, [&](std::uint32_t view, Bytes offset, Bytes size) {
    tell(Change::Kind::unmapped, {extent.views[view].base + offset, size}, *extent.arena);
    tell(Change::Kind::mapped, {extent.views[block.view].base + offset, size}, *extent.arena);
  });
  tell(Change::Kind::allocated, {block.address(), block.requested}, *extent.arena);
}

void Journal::hide_block(const Span& block) const noexcept {
  const Extent& extent = *block.extent;
  tell(Change::Kind::free_completed, {block.address(), block.requested}, *extent.arena);
  for_each_guest_part(block, [&](std::uint32_t view, Bytes offset, Bytes size) {
    tell(Change::Kind::unmapped, {extent.views[block.view].base + offset, size}, *extent.arena);
    tell(Change::Kind::mapped, {extent.views[view].base + offset, size}, *extent.arena);
  });
}

void Journal::hide_blocks(const Arena& arena) const noexcept {
  if (!observed()) return;
  attempt([&] {
    for (const Span* block : arena.live_blocks()) {
      if (block->state == Span::State::owned)
        tell(Change::Kind::free_requested, {block->address(), block->requested}, arena);
      hide_block(*block);
    }
  });
}

void Journal::show_blocks(const Arena& arena) const noexcept {
  if (!observed()) return;
  attempt([&] {
    for (const Span* block : arena.live_blocks()) {
      show_block(*block);
      if (block->state != Span::State::owned)
        tell(Change::Kind::free_requested, {block->address(), block->requested}, arena);
    }
  });
}

void Journal::tell_pages(Change::Kind kind, Arena& arena) const noexcept {
  if (!observed()) return;
  attempt([&] {
    for (Extent* extent : arena.extents_with_twins()) {
      std::vector<Site> sites = home_sites(*extent);
      for (const SiteRun& run : runs_of(sites)) tell(kind, run.range(), arena);
    }
  });
}

}  // namespace pagewell
