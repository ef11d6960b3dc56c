#include "replay/script.h"

#include <utility>

#include "base/error.h"

namespace pagewell::replay {

void ScriptWriter::allocate(Address address, const Block& block) {
  ++tally_.allocations;
  Place& place = places_[address];
  if (place.live) {
    ++tally_.lost_frees;
    add({.kind = Step::Kind::free, .value = *place.live});
  }
  const std::int64_t index = number(block);
  place.live = index;
  add({.kind = Step::Kind::allocate, .value = index});
}

bool ScriptWriter::free(Address address) {
  const auto found = places_.find(address);
  if (found == places_.end()) return false;
  ++tally_.frees;
  if (const auto index = std::exchange(found->second.live, std::nullopt)) {
    add({.kind = Step::Kind::free, .value = *index});
  } else {
    ++tally_.lost_allocations;
  }
  return true;
}

void ScriptWriter::add_older(Address address, const Block& block) {
  places_[address].live = older_[address] = number(block);
}

void ScriptWriter::keep(Address address, const Block& block) {
  const auto found = places_.find(address);
  if (found == places_.end()) {
    add_older(address, block);
  } else if (!found->second.live) {
    ++tally_.lost_allocations;
    add({.kind = Step::Kind::allocate, .value = number(block)});
  }
  excuse(address);
}

void ScriptWriter::excuse(Address address) {
  if (const auto found = places_.find(address); found != places_.end()) found->second.excused = true;
}

ScriptWriter::Tally ScriptWriter::finish(Bytes reserved) {
  for (const auto& [address, place] : places_) tally_.lost_frees += place.live && !place.excused ? 1 : 0;

  std::vector<Step> prologue;
  for (const auto& [address, index] : older_) {
    prologue.push_back({.kind = Step::Kind::allocate, .value = index});
    tally_.older_bytes += raw(script_.blocks[static_cast<std::size_t>(index)].size);
  }
  script_.steps.insert(script_.steps.begin(), prologue.begin(), prologue.end());
  tally_.older_blocks = script_.prologue = prologue.size();
  tally_.streams = streams_.size();
  script_.reserved = reserved;
  return tally_;
}

std::int64_t ScriptWriter::number(Block block) {
  block.stream = streams_.try_emplace(block.stream, Stream{streams_.size()}).first->second;
  if (streams_.size() > max_streams) {
    throw Error{Code::invalid_argument, "it has more streams than the limit of ", max_streams, ". Record fewer steps."};
  }
  script_.blocks.push_back(block);
  return std::ssize(script_.blocks) - 1;
}

}  // namespace pagewell::replay
