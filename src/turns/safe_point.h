// Brings a process to where none of its work is queued or running, so that any page may move.
#pragma once

#include <vector>

#include "heap/heap.h"
#include "move/pager.h"

namespace pagewell::turns {

/// One thread uses it, and no method blocks.
class SafePoint {
 public:
  /// `gate` holds the work of all the heaps' devices.
  void add(Heap& heap, Door& gate);

  /// Shuts the gate, and returns true once the devices have finished. Call it again until then. A capture is left to
  /// end first.
  bool approach();
  /// Leaves it to let some calls through. A peer's kernel may be waiting for one of them.
  void step(int calls);
  /// Lets the process run.
  void leave() noexcept;
  /// Has every call fail from now on.
  void abandon() noexcept;

  /// Whether a call waits for the process to run.
  [[nodiscard]] bool wanted() const;
  /// Whether any call has been made since the last time that this was asked, or is under way.
  bool called();
  /// Whether the devices still have work that was queued by then. It records an event, and is right only at later
  /// calls.
  bool devices_busy();

 private:
  using Clock = std::chrono::steady_clock;

  bool devices_finished();
  void open_heaps() noexcept;

  std::vector<Heap*> heaps_;
  std::vector<Heap*> unfinished_;
  Door* gate_ = nullptr;
  bool shut_ = false;
  bool marked_ = false;
  Clock::time_point step_end_{};
};

}  // namespace pagewell::turns
