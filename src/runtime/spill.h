// Spilling, for the process as a whole.
#pragma once

#include "heap/heap.h"
#include "runtime/options.h"

namespace pagewell {

/// Lets each heap of that kind, open or not, use host memory: PAGEWELL_SPILL_LIMIT, or else half of the machine's or
/// the cgroup's. The first spill prints a warning.
void enable_spill(DeviceKind kind);
/// Gives a heap of that kind the limit that is in force.
void apply_spill_limit(const Options& options, DeviceKind kind, Heap& heap);

/// From the first `forbid_spill` until the last has had its `allow_spill`, no thread's new blocks spill.
void forbid_spill();
void allow_spill();

/// Runs `unspill` on every heap, and returns how much is left in host memory.
Bytes unspill_all();

}  // namespace pagewell
