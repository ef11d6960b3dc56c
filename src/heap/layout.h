// The records that tie addresses to pages.
//
// An *extent* is a stretch of offsets, tiled by *spans*: blocks and holes. It is also cut into page-sized *slots*,
// and a slot needs a page only while a block touches it. A *view* gives the extent addresses. Where the driver can
// alias, an extent may have several views, which remember different pages for the same slot.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <span>
#include <tuple>
#include <vector>

#include "heap/timeline.h"

namespace pagewell {

class Arena;
struct Extent;

/// One cache line, since an allocation's time goes in fetching these.
struct alignas(64) Span {
  enum class State : std::uint8_t { hole, owned, awaiting_streams };  // Or awaiting the end of its leases.

  Bytes offset{};
  Bytes size{};
  Extent* extent = nullptr;
  Span* before = nullptr;
  Span* after = nullptr;
  union {
    Span* left = nullptr;  // Holes only: links in the hole index.
    std::uint64_t serial;  // Blocks only, like the rest.
  };
  union {
    Span* right = nullptr;
    Bytes requested;
  };
  std::uint32_t leases = 0;
  std::uint16_t view = 0;
  State state = State::hole;
  bool on_other_streams = false;

  [[nodiscard]] Bytes end() const { return offset + size; }
  [[nodiscard]] Address address() const;
  /// A hint that it is about to be freed, which looks at both.
  void expect_neighbours() const {
    __builtin_prefetch(before, 1);
    __builtin_prefetch(after, 1);
  }
};

static_assert(sizeof(Span) == 64);

/// One slot of one view: a place where a page can be mapped.
struct Site {
  Extent* extent = nullptr;
  std::uint32_t view = 0;
  std::uint32_t slot = 0;

  friend bool operator==(const Site&, const Site&) = default;
};

enum class Tier : std::uint8_t { device, host };

struct Page {
  PageHandle handle{};
  Bytes size{};
  Tier tier = Tier::device;
  bool busy = false;        // It backs a slot. If not, it is idle.
  bool offered = false;     // It has been idle since `Heap::spare_idle` began.
  Fence last_use;           // Idle pages only.
  Page* older = nullptr;    // Neighbours among the pages that went idle on the same timeline.
  Page* newer = nullptr;    //
  std::uint64_t claim = 0;  // Equals the page pool's current claim while one search has set it aside.
  Site home;                // Where snapshots show it: the site of its latest use. Empty if it has none.
  std::vector<Site> sites;  // All its mappings.
  std::list<Page>::iterator self;
};

struct Mapping {
  Page* page = nullptr;
  Epoch last_use = 0;  // On the arena's `users` timeline.
};

struct View {
  Address base{};
  std::vector<Mapping> mappings;  // One a slot.
};

struct Slot {
  Page* page = nullptr;
  std::uint32_t blocks = 0;
  std::uint16_t view = 0;  // Where the page has its `home`. Most allocations then need not fetch its record.
  bool paused = false;     // It gave its page up, and a resume must bring one.
};

/// Slots `first` to `last`, inclusive.
struct SlotRange {
  std::uint32_t first = 0;
  std::uint32_t last = 0;
};

struct Extent {
  Arena* arena = nullptr;
  Bytes size{};
  unsigned page_shift = 0;
  std::uint32_t serial = 0;
  Span* first = nullptr;
  std::vector<Slot> slots;  // As far as blocks have reached. None in a segment from a pool's source.
  std::vector<View> views;
  std::vector<Site> paused_sites;  // Where its slots' pages were mapped when it was paused.

  [[nodiscard]] Bytes page_size() const { return Bytes{std::uint64_t{1} << page_shift}; }
  [[nodiscard]] bool empty() const { return first->state == Span::State::hole && first->after == nullptr; }

  [[nodiscard]] SlotRange slots_under(Bytes offset, Bytes length) const {
    return {.first = static_cast<std::uint32_t>(raw(offset) >> page_shift),
            .last = static_cast<std::uint32_t>((raw(offset + length) - 1) >> page_shift)};
  }
  [[nodiscard]] bool backed(std::uint32_t slot) const { return slot < slots.size() && slots[slot].page != nullptr; }
};

inline Address Span::address() const { return extent->views[view].base + offset; }

inline Mapping& mapping_at(Site site) { return site.extent->views[site.view].mappings[site.slot]; }

inline Range range_of(Site site) {
  const Bytes page = site.extent->page_size();
  return {.start = site.extent->views[site.view].base + page * site.slot, .size = page};
}

template <class Visit>
void for_each_mapped_site(Extent& extent, Visit visit) {
  for (std::uint32_t view = 0; view < extent.views.size(); ++view) {
    for (std::uint32_t slot = 0; slot < extent.slots.size(); ++slot) {
      const Site site{.extent = &extent, .view = view, .slot = slot};
      if (mapping_at(site).page != nullptr) visit(site);
    }
  }
}

/// Sorts `sites`, then calls `visit(run, range)` for each run of neighbours in one view.
template <class Visit>
void for_each_run(std::span<Site> sites, Visit visit) {
  std::ranges::sort(sites, {}, [](Site site) { return std::tuple{site.extent->serial, site.view, site.slot}; });
  while (!sites.empty()) {
    const Site first = sites.front();
    std::uint32_t count = 1;
    while (count < sites.size() && sites[count] == Site{first.extent, first.view, first.slot + count}) ++count;
    visit(sites.first(count), Range{.start = range_of(first).start, .size = first.extent->page_size() * count});
    sites = sites.subspan(count);
  }
}

}  // namespace pagewell
