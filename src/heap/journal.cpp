#include "heap/journal.h"

#include "base/error.h"

namespace pagewell {

void Journal::note_move(Site from, Site to) noexcept {
  attempt([&] {
    if (from.extent != nullptr) departures_.push_back(from);
    if (to.extent != nullptr) arrivals_.push_back(to);
  });
}

void Journal::tell_moves() noexcept {
  const auto tell_all = [this](Change::Kind kind, std::vector<Site>& sites) {
    for_each_run(sites, [&](std::span<Site> run, Range range) { tell(kind, range, *run.front().extent->arena); });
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

}  // namespace pagewell
