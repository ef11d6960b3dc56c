// How far each stream has got, learnt with as few event calls as possible.
//
// A stream's work is cut into numbered *epochs*. Freeing a block only notes the current epoch. An event is recorded,
// which ends that epoch, when somebody needs to know that it is over.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "driver/driver.h"
#include "heap/stats.h"
#include "heap/types.h"

namespace pagewell {

using Epoch = std::uint64_t;  // Zero is before any work.

class Timeline {
 public:
  Timeline(Driver& driver, StreamRef stream, std::size_t index, Stats& stats);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  [[nodiscard]] Driver& driver() const { return *driver_; }
  [[nodiscard]] StreamRef stream() const { return stream_; }
  /// Counts a heap's timelines from zero.
  [[nodiscard]] std::size_t index() const { return index_; }

  [[nodiscard]] Epoch now() const { return now_; }
  /// As far as is known without asking the driver.
  [[nodiscard]] bool finished(Epoch epoch) const { return epoch <= finished_; }

  /// Ends the epoch, if it is still the current one.
  void end(Epoch epoch);
  /// Asks the driver about the epochs that have ended.
  void poll();
  void wait_on_host(Epoch epoch);
  void wait_on_stream(Stream waiter, Epoch epoch);
  /// The caller has waited for the whole device.
  void note_all_finished();

 private:
  struct Mark {
    Epoch epoch;
    Event event;
  };

  Mark mark_covering(Epoch epoch);
  void finish_through(Epoch epoch);

  Epoch now_ = 1;
  Epoch finished_;
  Driver* driver_;
  StreamRef stream_;
  std::size_t index_;
  Stats* stats_;
  std::deque<Mark> marks_;  // One for each epoch that has ended and is not known to have finished.
  std::vector<Event> spare_events_;
};

/// A point in one stream's work.
struct Fence {
  Timeline* timeline = nullptr;
  Epoch epoch = 0;

  [[nodiscard]] bool passed() const { return timeline->finished(epoch); }
};

/// The latest of several fences on each timeline, so that each costs one wait.
class FenceSet {
 public:
  void add(Fence fence);
  void wait_on_host() const;
  void wait_on_stream(Stream waiter) const;

 private:
  std::vector<Fence> fences_;
};

/// A heap's timelines, and whether it may make event calls now.
class Timelines {
 public:
  Timelines(Driver& driver, Stats& stats);

  Timeline& of(Driver& owner, StreamRef stream);
  /// Stands for every stream of the heap's device.
  Timeline& whole_device() { return all_.front(); }
  std::deque<Timeline>& all() { return all_; }

  void wait_for_device();
  /// For all work on the other devices whose streams have been recorded on blocks.
  void wait_for_peers();

  [[nodiscard]] bool capturing() const { return captures_ > 0; }
  void begin_capture() { ++captures_; }
  void end_capture() { captures_ -= captures_ > 0 ? 1 : 0; }

 private:
  std::deque<Timeline> all_;
  Stats* stats_;
  int captures_ = 0;
};

}  // namespace pagewell
