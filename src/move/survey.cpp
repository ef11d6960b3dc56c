#include "move/survey.h"

namespace pagewell {
namespace {

/// An operation allocates its outputs and its workspace before it launches anything.
constexpr std::uint64_t fresh_blocks = 4;
constexpr std::uint64_t young_blocks = 32;

std::uint64_t pieces_under(const Span& block, Bytes start, Bytes size, Bytes piece) {
  const std::uint64_t first = excess(block.offset, start) / piece;
  const std::uint64_t last = (std::min(block.end() - start, size) - 1_B) / piece;
  return last >= 64 ? ~std::uint64_t{0} : (~std::uint64_t{0} >> (63 - last)) & (~std::uint64_t{0} << first);
}

}  // namespace

Survey::Survey(Lanes& lanes, Bytes small_page, const Scope& scope) {
  for (const Arena* arena : lanes.arenas()) {
    if (arena->source != nullptr || arena->keeps_pages() || arena->residence->paused) continue;
    if (arena->small && !scope.small_pages) continue;
    for (const Span* block : arena->live_blocks()) {
      const Range range{block->address(), block->size};
      const UseTable::Use use = scope.uses != nullptr ? scope.uses->use_of(range) : UseTable::Use{};
      bool spilled = false;
      for_each_slot(*block, [&](const Extent& extent, std::uint32_t index) {
        const Slot& slot = extent.slots[index];
        // Blocks come in the order of their offsets, so those of one page are together.
        if (pages.empty() || pages.back().page != slot.page) pages.push_back({.page = slot.page, .use = use});
        PageUse& one = pages.back();
        const Bytes start = extent.page_size() * index;
        if (use.last >= one.use.last) {
          one.use = use;
          one.block = range.size;
          one.share = std::min(block->end(), start + extent.page_size()) - std::max(block->offset, start);
        }
        one.pieces |= pieces_under(*block, start, extent.page_size(), small_page);
        one.views |= 1U << block->view;
        one.stays = slot.shared || slot.page->exposed;
        one.fresh = one.fresh || block->serial + fresh_blocks > scope.allocations;
        one.young = one.young || block->serial + young_blocks > scope.allocations;
        one.wanted = one.wanted || range.overlaps(scope.wanted);
        spilled = spilled || one.on_host();
      });
      if (spilled) spilled_blocks.push_back(range);
    }
  }
}

}  // namespace pagewell
