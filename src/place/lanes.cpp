#include "place/lanes.h"

#include <limits>
#include <set>

namespace pagewell {

LaneKey Lanes::canonical(LaneKey key) {
  if (key.pool != PoolId{} && pools_->referenced(key.pool).source != nullptr) key.region = {};
  return key;
}

Lane* Lanes::search(LaneKey key) {
  const auto found = lanes_.find(canonical(key));
  if (found == lanes_.end()) return nullptr;
  latest_ = &*found;
  return &found->second;
}

/// The latest in use, which is the likeliest to have its pages still.
std::map<LaneKey, Lane>::iterator Lanes::to_take_over(const Request& request, bool spills, Epoch passed) {
  auto best = lanes_.end();
  if (!request.stream.external || request.pool != PoolId{} || memory_of(request.region) != Memory::paged ||
      find(request, spills) != nullptr) {
    return best;
  }
  for (auto at = lanes_.begin(); at != lanes_.end() && at->first.pool == PoolId{}; ++at) {
    const auto& [other, lane] = *at;
    if (other.region != request.region || other.spills != spills || !lane.small.external) continue;
    if (!lane.vacant() || lane.last_free() > passed) continue;
    if (best == lanes_.end() || lane.last_free() > best->second.last_free()) best = at;
  }
  return best;
}

bool Lanes::may_take_over(const Request& request) {
  return to_take_over(request, false, std::numeric_limits<Epoch>::max()) != lanes_.end();
}

Lane* Lanes::take_over(const Request& request, bool spills, Epoch passed) {
  const auto vacant = to_take_over(request, spills, passed);
  if (vacant == lanes_.end()) return nullptr;
  auto node = lanes_.extract(vacant);
  node.key().stream = request.stream.handle;
  latest_ = &*lanes_.insert(std::move(node)).position;
  return &latest_->second;
}

Lane& Lanes::find_or_add(const Request& request, bool spills) {
  if (Lane* const lane = find(request, spills)) return *lane;
  const LaneKey key =
      canonical({.pool = request.pool, .region = request.region, .stream = request.stream.handle, .spills = spills});
  ArenaTraits traits{.stream = key.stream,
                     .pool = key.pool,
                     .region = key.region,
                     .residence = &residence(key.region, spills),
                     .external = request.stream.external,
                     .spills = spills,
                     .source = nullptr};
  if (key.pool != PoolId{}) {
    const Pool& pool = pools_->referenced(key.pool);
    traits.source =
        pool.source == nullptr && pool.plain && key.region == RegionId{} ? source_of_(Memory::plain) : pool.source;
  }
  if (memory_of(key.region) != Memory::paged) traits.source = source_of_(memory_of(key.region));
  return lanes_.try_emplace(key, traits, capabilities_).first->second;
}

std::vector<Arena*> Lanes::arenas() {
  std::vector<Arena*> found;
  found.reserve(lanes_.size() * 3);
  for (auto& [key, lane] : lanes_) std::ranges::copy(lane.arenas(), std::back_inserter(found));
  return found;
}

std::vector<Arena*> Lanes::arenas_of(PoolId pool) {
  std::vector<Arena*> found;
  for (auto at = lanes_.lower_bound({.pool = pool}); at != lanes_.end() && at->first.pool == pool; ++at) {
    std::ranges::copy(at->second.arenas(), std::back_inserter(found));
  }
  return found;
}

std::vector<std::shared_ptr<SegmentSource>> Lanes::erase_unused() {
  latest_ = nullptr;
  std::erase_if(lanes_, [](const auto& entry) { return entry.second.unused(); });

  std::set<const Residence*> in_use;
  for (const auto& [key, lane] : lanes_) in_use.insert(lane.small.residence);
  std::erase_if(residences_, [&](const auto& entry) {
    return !entry.second.moving && !entry.second.paused && !in_use.contains(&entry.second);
  });

  std::vector<PoolId> gone;
  for (const auto& [id, pool] : pools_->all()) {
    if (pool.references == 0 && arenas_of(id).empty()) gone.push_back(id);
  }
  std::vector<std::shared_ptr<SegmentSource>> sources;
  sources.reserve(gone.size());
  for (const PoolId id : gone) sources.push_back(pools_->erase(id));
  return sources;
}

}  // namespace pagewell
