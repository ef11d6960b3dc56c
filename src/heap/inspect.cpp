#include "heap/inspect.h"

#include "pages/journal.h"
#include "pages/page.h"

namespace pagewell {
namespace {

/// The offsets at which one view starts (+1) and stops (-1) showing held memory.
using Edges = std::map<Bytes, int>;

void mark(Edges& edges, Bytes offset, Bytes size, int sign) {
  edges[offset] += sign;
  edges[offset + size] -= sign;
}

/// `blocks` are the view's, by offset.
void append_view(const Extent& extent, Address base, const Edges& edges, std::span<const Span* const> blocks,
                 std::vector<Segment>& segments) {
  const Arena& arena = *extent.arena;
  Bytes start{};
  for (const auto& [offset, step] : edges) {
    if (step > 0) start = offset;
    if (step >= 0) continue;
    Segment& segment = segments.emplace_back(Segment{.range = {.start = base + start, .size = offset - start},
                                                     .stream = arena.stream,
                                                     .pool = arena.pool,
                                                     .small = arena.small,
                                                     .from_source = arena.source != nullptr,
                                                     .serial = extent.serial,
                                                     .parts = {}});
    Bytes at = start;
    for (; !blocks.empty() && blocks.front()->offset < offset; blocks = blocks.subspan(1)) {
      const Span& block = *blocks.front();
      if (at != block.offset) segment.parts.push_back({.size = block.offset - at});
      const auto use = block.state == Span::State::owned ? Segment::Use::owned : Segment::Use::awaiting_streams;
      segment.parts.push_back({.size = block.size, .requested = block.requested, .use = use});
      at = block.end();
    }
    if (at != offset) segment.parts.push_back({.size = offset - at});
  }
}

void append_extent(Extent& extent, std::vector<Segment>& segments) {
  std::vector<Edges> edges(extent.views.size());
  std::vector<std::vector<const Span*>> blocks(extent.views.size());
  if (extent.arena->source != nullptr) mark(edges[0], 0_B, extent.size, 1);
  for (Extent* part : {&extent, extent.fine.get()}) {
    if (part == nullptr) continue;
    for (const Site site : home_sites(*part)) {
      mark(edges[site.view], part->page_size() * site.slot, part->page_size(), 1);
    }
  }
  for (const Span* span = extent.first; span != nullptr; span = span->after) {
    if (!span->live() || extent.arena->residence->paused) continue;
    blocks[span->view].push_back(span);
    for_each_guest_part(*span, [&](std::uint32_t view, Bytes offset, Bytes size) {
      mark(edges[view], offset, size, -1);
      mark(edges[span->view], offset, size, 1);
    });
  }
  for (std::size_t view = 0; view < extent.views.size(); ++view) {
    append_view(extent, extent.views[view].base, edges[view], blocks[view], segments);
  }
}

}  // namespace

std::vector<Segment> segments_of(Lanes& lanes) {
  std::vector<Segment> segments;
  for (Arena* arena : lanes.arenas()) {
    for (Extent& extent : arena->extents()) append_extent(extent, segments);
  }
  std::ranges::sort(segments, {}, [](const Segment& segment) { return segment.range.start; });
  return segments;
}

}  // namespace pagewell
