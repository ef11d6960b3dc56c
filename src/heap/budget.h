// What a heap asks before it holds more memory. It asks by the page, so the warm path never comes here.
#pragma once

#include <string>

#include "base/units.h"

namespace pagewell {

/// Every method runs under the heap's lock, perhaps during a capture, and must not call the heap.
class Budget {
 public:
  virtual ~Budget() = default;

  /// Counts `size` more as held, or says no and counts nothing.
  virtual bool take(Bytes size) = 0;
  virtual void give(Bytes size) noexcept = 0;
  /// The most that `take` would grant now.
  virtual Bytes room() = 0;
  /// Why `take` would refuse `size`. It completes "Tried to allocate 2 GiB, but ...".
  virtual std::string refusal(Bytes size) = 0;
  /// Whether the user has set a cap, and so could raise it.
  virtual bool capped() = 0;

  /// The heap lacks `size` and has nothing left to try. Waits a moment for others to give memory back, and says whether
  /// any did.
  virtual bool ask_neighbours(Bytes size) = 0;
  /// Sentences for an out-of-memory error, each with a space before it: who else holds the device.
  virtual std::string neighbours() = 0;

  /// Before a resume that needs `size`, of which `idle` is at hand: takes back the share that the pause lent, or
  /// throws `Code::out_of_memory`.
  virtual void recall(Bytes /*size*/, Bytes /*idle*/) {}
  /// As each `Suspension` ends, and when paused blocks go: all that paused regions need back.
  virtual void note_paused(Bytes total) noexcept = 0;
};

}  // namespace pagewell
