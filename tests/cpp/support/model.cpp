#include "support/model.h"

#include <array>
#include <utility>

#include "support/require.h"

namespace pagewell::testing {
namespace {

constexpr std::array block_gauges{
    std::pair{&Stats::owned_blocks, "owned_blocks"}, std::pair{&Stats::owned_bytes, "owned_bytes"},
    std::pair{&Stats::live_blocks, "live_blocks"}, std::pair{&Stats::live_rounded_bytes, "live_rounded_bytes"},
    std::pair{&Stats::live_bytes, "live_bytes"}};
constexpr std::array splits{&SplitGauge::all, &SplitGauge::small, &SplitGauge::large};

template <class Change>
void for_each_gauge(Stats& stats, const Change& change) {
  for (const auto& [member, name] : block_gauges) {
    for (const auto split : splits) change(stats.*member.*split);
  }
}

}  // namespace

void Model::changed(const Change& change) noexcept {
  history_.changed(change);
  if (change.kind == Change::Kind::source_obtained) source_segments_[change.range.start] = change.range.size;
  const bool begins = change.kind == Change::Kind::allocated;
  if (!begins && change.kind != Change::Kind::free_completed) return;
  const auto count = begins ? &SplitGauge::add : &SplitGauge::remove;
  const bool small = change.range.size <= largest_small_block;
  (stats_.live_blocks.*count)(small, 1);
  (stats_.live_bytes.*count)(small, raw(change.range.size));
  (stats_.live_rounded_bytes.*count)(small, raw(rounded(change.range, change.pool)));
  stats_.highest_live_bytes = std::max(stats_.highest_live_bytes, Bytes{stats_.live_bytes.all.current});
}

Model::Owned& Model::add(const Block& block) {
  require(raw(block.address) % raw(alignment_) == 0, "a misaligned block at ", block.address);
  const std::vector<Range> physical = device_.physical({block.address, block.size});
  Bytes mapped{};
  for (const Range bytes : physical) {
    require(!physical_.touches(bytes), "the block at ", block.address, " shares physical bytes with a live one");
    physical_.assign(bytes, block.address);
    mapped += bytes.size;
  }
  require(mapped == block.size, "the block at ", block.address, " is not wholly mapped");
  const bool small = block.requested <= largest_small_block;
  stats_.owned_blocks.add(small, 1);
  stats_.owned_bytes.add(small, raw(block.size));
  return owned_[block.address] = {.block = block, .physical = physical, .tag = {}, .written = {}};
}

void Model::remove(Address address) {
  const Owned& owned = owned_.at(address);
  for (const Range bytes : owned.physical) physical_.erase(bytes);
  const bool small = owned.block.requested <= largest_small_block;
  stats_.owned_blocks.remove(small, 1);
  stats_.owned_bytes.remove(small, raw(owned.block.size));
  owned_.erase(address);
}

void Model::reset_peaks() {
  for_each_gauge(stats_, [](Gauge& gauge) { gauge.peak = gauge.current; });
}

void Model::reset_totals() {
  for_each_gauge(stats_, [](Gauge& gauge) { gauge.added = gauge.removed = 0; });
}

Bytes Model::rounded(Range requested, PoolId pool) const {
  const auto segment = source_segments_.find(requested.start);
  const bool whole = whole_pools_.contains(pool) && segment != source_segments_.end();
  return whole ? segment->second : round_up(requested.size, alignment_);
}

std::vector<Block> Model::pool_blocks(PoolId pool) const {
  std::vector<Block> blocks;
  for (const auto& [address, owned] : owned_) {
    if (owned.block.pool == pool) blocks.push_back(owned.block);
  }
  return blocks;
}

void Model::check(const Heap& heap) const {
  heap.check();
  std::vector<Segment> segments;
  heap.inspect([&](std::vector<Segment> seen) { segments = std::move(seen); });
  history_.check(segments);
  check_blocks(heap);

  const Stats stats = heap.stats();
  for (const auto& [member, name] : block_gauges) require(stats.*member == stats_.*member, name, " is wrong");
  require(stats.highest_live_bytes == stats_.highest_live_bytes, "highest_live_bytes is wrong");
  check_memory(stats, segments);
}

void Model::check_blocks(const Heap& heap) const {
  for (const auto& [address, live] : history_.blocks()) {
    require(live.owned == owned_.contains(address), "the history is wrong about who owns ", address);
  }
  for (const auto& [address, owned] : owned_) {
    require(is_live(address), "the history lacks the block at ", address);
    require(heap.find(address) == owned.block, "find is wrong about ", address);
    require(device_.physical(owned.range()) == owned.physical, "the block at ", address, " moved");
    require(!owned.tag || device_.holds(owned.range(), *owned.tag), "the block at ", address, " lost its contents");
  }
}

void Model::check_memory(const Stats& stats, const std::vector<Segment>& segments) const {
  const FakeDevice::Usage usage = device_.usage();
  const Bytes held{stats.held_bytes.all.current};
  require(held == usage.page_bytes + usage.source_bytes, "held_bytes is ", held, " but the device has given ",
          usage.page_bytes + usage.source_bytes);
  require(stats.held_pieces.all.current == usage.pieces, "held_pieces is wrong");
  require(stats.held_bytes.small.current + stats.held_bytes.large.current == raw(held), "held_bytes is split wrongly");
  require(raw(held) <= stats.held_bytes.all.peak && Bytes{stats.held_bytes.all.peak} <= stats.highest_held_bytes,
          "a peak is below what is held");

  Bytes shown{};
  Bytes in_pools{};
  for (const Segment& segment : segments) {
    shown += segment.range.size;
    if (segment.pool != PoolId{}) in_pools += segment.range.size;
  }
  require(shown == held, "the segments sum to ", shown, " but ", held, " is held");
  require(stats.pinned_bytes <= in_pools, "pinned_bytes is more than the pools' segments");
  require(stats.idle_bytes + stats.pinned_bytes <= held, "idle and pinned bytes are more than is held");
  require(stats.idle_bytes + Bytes{stats.live_rounded_bytes.all.current} <= held, "idle pages have live bytes in them");
}

}  // namespace pagewell::testing
