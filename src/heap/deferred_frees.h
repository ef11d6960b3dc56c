// Blocks that were used on streams other than their own, and must outlast that work.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "heap/layout.h"

namespace pagewell {

class DeferredFrees {
 public:
  void note_use(Span& block, Timeline& timeline) {
    std::vector<Timeline*>& timelines = uses_[&block];
    if (std::ranges::find(timelines, &timeline) == timelines.end()) timelines.push_back(&timeline);
    block.on_other_streams = true;
  }

  /// The block was freed. Events that cannot be recorded now are recorded by a later `collect`.
  void defer(Span& block, bool capturing) {
    for (Timeline* timeline : uses_.at(&block)) {
      Queue& queue = queues_.try_emplace(timeline->index(), Queue{.timeline = timeline, .entries = {}}).first->second;
      queue.entries.push_back({.block = &block, .epoch = timeline->now()});
      if (!capturing) attempt([&] { timeline->end(timeline->now()); });
    }
  }

  /// Waits until the other streams have finished all their work so far.
  void wait_for(Span& block) {
    for (Timeline* timeline : uses_.at(&block)) timeline->wait_on_host(timeline->now());
  }

  /// Drops what is known of the block, freed or not.
  void forget(Span& block) noexcept {
    uses_.erase(&block);
    block.on_other_streams = false;
    for (auto at = queues_.begin(); at != queues_.end();) {
      std::erase_if(at->second.entries, [&](const Entry& entry) { return entry.block == &block; });
      at = at->second.entries.empty() ? queues_.erase(at) : std::next(at);
    }
  }

  [[nodiscard]] bool any() const { return !queues_.empty(); }
  /// Whether any block, freed or not, is in use on another stream.
  [[nodiscard]] bool any_uses() const { return !uses_.empty(); }

  /// Calls `complete(block)` for each block whose streams are done with it. Not during a capture.
  template <class Complete>
  void collect(bool wait, Complete complete) {
    for (auto at = queues_.begin(); at != queues_.end();) {
      auto& [timeline, entries] = at->second;
      const Epoch newest = entries.back().epoch;
      // A stream that cannot be asked now, since it is capturing, only keeps its blocks for longer.
      attempt([&, stream = timeline] {
        stream->end(newest);
        stream->poll();
        if (wait) stream->wait_on_host(newest);
      });
      for (; !entries.empty() && timeline->finished(entries.front().epoch); entries.pop_front()) {
        const auto use = uses_.find(entries.front().block);
        std::erase(use->second, timeline);
        if (!use->second.empty()) continue;
        uses_.erase(use);
        complete(*entries.front().block);
      }
      at = entries.empty() ? queues_.erase(at) : std::next(at);
    }
  }

 private:
  struct Entry {
    Span* block;
    Epoch epoch;
  };
  struct Queue {
    Timeline* timeline;
    std::deque<Entry> entries;
  };

  std::unordered_map<Span*, std::vector<Timeline*>> uses_;
  std::map<std::size_t, Queue> queues_;  // By timeline. None is empty.
};

}  // namespace pagewell
