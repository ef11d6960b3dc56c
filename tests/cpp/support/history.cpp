#include "support/history.h"

#include <iterator>
#include <optional>

#include "support/require.h"

namespace pagewell::testing {

void History::changed(const Change& change) noexcept {
  try {
    apply(change);
  } catch (const std::exception& error) {
    if (first_error_.empty()) first_error_ = concat(error.what(), ": ", change.range.size, " at ", change.range.start);
  }
}

void History::apply(const Change& change) {
  using enum Change::Kind;
  const Range range = change.range;
  const bool from_source = change.kind == source_obtained || change.kind == source_returned;
  const Holder holder{change.stream, change.pool, from_source ? range.start : Address{}};
  const auto block = blocks_.find(range.start);
  require(range.size != 0_B, "an empty change");

  switch (change.kind) {
    case allocated: {
      const Range rounded{range.start, can_.block_size(range.size)};
      std::optional<Holder> first;
      const auto like_the_first = [&](const Holder& piece) { return piece == (first ? *first : first.emplace(piece)); };
      require(held_.measure(rounded, like_the_first) == rounded.size, "a new block is not inside one segment");
      require(!has_block_in(rounded), "a new block overlaps a live one");
      blocks_[range.start] = {.requested = range.size};
      break;
    }
    case free_requested:
      require(block != blocks_.end() && block->second == Live{range.size, true}, "a free of no owned block");
      block->second.owned = false;
      break;
    case free_completed:
      require(block != blocks_.end() && block->second == Live{range.size, false}, "a free completed but never asked");
      blocks_.erase(block);
      break;
    case mapped:
    case source_obtained:
      require(!held_.touches(range), "a range joined the segments twice");
      held_.assign(range, holder);
      break;
    case unmapped:
    case source_returned:
      require(held_.is(range, holder), "a range left segments that it had not joined");
      require(!has_block_in(range), "a range left the segments with a live block in it");
      held_.erase(range);
      break;
  }
}

bool History::has_block_in(Range range) const {
  const auto after = blocks_.lower_bound(range.end());
  if (after == blocks_.begin()) return false;
  const auto& [address, block] = *std::prev(after);
  return address + can_.block_size(block.requested) > range.start;
}

void History::check(const std::vector<Segment>& segments) const {
  require(first_error_.empty(), "history: ", first_error_);
  RangeMap<Holder> shown;
  std::map<Address, Live> blocks;
  Address previous_end{};
  for (const Segment& segment : segments) {
    require(segment.range.start >= previous_end, "segments overlap or are out of order at ", segment.range.start);
    shown.assign(segment.range, {segment.stream, segment.pool, segment.from_source ? segment.range.start : Address{}});
    Address next = segment.range.start;
    for (const Segment::Part& part : segment.parts) {
      require(part.size != 0_B, "an empty part at ", next);
      if (part.use != Segment::Use::free) blocks[next] = {part.requested, part.use == Segment::Use::owned};
      next = next + part.size;
    }
    require(!segment.parts.empty() && next == segment.range.end(), "parts do not tile ", segment.range.start);
    previous_end = next;
  }
  require(shown.runs() == held_.runs(), "the changes do not give the segments' ranges");
  require(blocks == blocks_, "the changes do not give the segments' blocks");
}

}  // namespace pagewell::testing
