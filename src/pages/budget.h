// What a heap asks before it holds more memory. It asks by the page, so the warm path never comes here.
#pragma once

#include <string>

#include "base/heap_lock.h"
#include "base/units.h"
#include "pages/counters.h"

namespace pagewell {

/// Any thread may call any method, perhaps during a capture. None runs under the heap's bookkeeping lock, and none may
/// call the heap.
class Budget {
 public:
  virtual ~Budget() = default;

  /// Counts `size` more as held, or says no and counts nothing.
  virtual bool take(Bytes size) PAGEWELL_UNLOCKED = 0;
  virtual void give(Bytes size) noexcept PAGEWELL_UNLOCKED = 0;
  /// `size` of what was taken has come from a pool's own allocator, which may unmap it without telling the heap.
  virtual void mark_external(Bytes /*size*/) noexcept PAGEWELL_UNLOCKED {}
  virtual void give_external(Bytes size) noexcept PAGEWELL_UNLOCKED { give(size); }
  /// The most that `take` would grant now.
  virtual Bytes room() PAGEWELL_UNLOCKED = 0;
  /// The most that it would if other programs held nothing.
  virtual Bytes room_under_cap() PAGEWELL_UNLOCKED { return room(); }
  /// Why `take` would refuse `size`. It completes "Tried to allocate 2 GiB, but ...".
  virtual std::string refusal(Bytes size) PAGEWELL_UNLOCKED = 0;
  /// Whether the user has set a cap, and so could raise it.
  virtual bool capped() PAGEWELL_UNLOCKED = 0;

  /// The heap lacks `size` and has nothing left to try. Waits a moment for others to give memory back, and says whether
  /// any did.
  virtual bool ask_neighbours(Bytes size) PAGEWELL_UNLOCKED = 0;
  /// Sentences for an out-of-memory error, each with a space before it: who else holds the device.
  virtual std::string neighbours() PAGEWELL_UNLOCKED = 0;

  /// Before a resume that needs `size`, of which `idle` is at hand: takes back the share that the pause lent, or
  /// throws `Code::out_of_memory`.
  virtual void recall(Bytes /*size*/, Bytes /*idle*/) {}
  /// As each move ends, and when paused blocks go: all that paused regions need back.
  virtual void note_paused(Bytes total) noexcept PAGEWELL_UNLOCKED = 0;

  /// Adds to what `top` and `metrics` show.
  virtual void count(const Counters& /*more*/) noexcept PAGEWELL_UNLOCKED {}
};

}  // namespace pagewell
