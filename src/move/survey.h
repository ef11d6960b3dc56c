// What is in the pages that could move: where their blocks lie, and when those were last used.
#pragma once

#include <vector>

#include "pages/page.h"
#include "place/lanes.h"

namespace pagewell {

/// A busy page outside the pools.
struct PageUse {
  Page* page = nullptr;
  UseTable::Use use;         // Of the block on it that was used last.
  Bytes block{};             // That block's size.
  Bytes share{};             // And how much of it is on this page.
  std::uint64_t pieces = 0;  // A bit for each small page's worth of it that blocks touch.
  std::uint32_t views = 0;   // A bit for each view through which they do.
  bool stays = false;        // It must stay on the device, whole, since others may map it.
  bool fresh = false;        // A block on it is so new that its first use is probably about to come.
  bool young = false;        // A block on it is among the last few dozen that were allocated.
  bool wanted = false;       // A block on it overlaps the range that the survey asked about.

  [[nodiscard]] bool on_host() const { return page->tier == Tier::host; }
};

struct Survey {
  struct Scope {
    bool small_pages = true;
    const UseTable* uses = nullptr;
    std::uint64_t allocations = 0;  // So far.
    Range wanted{};
  };

  Survey(Lanes& lanes, Bytes small_page, const Scope& scope) PAGEWELL_LOCKED;

  std::vector<PageUse> pages;
  std::vector<Range> spilled_blocks;  // Those with any host page.
};

}  // namespace pagewell
