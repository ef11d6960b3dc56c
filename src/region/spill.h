// Spilling, for the process as a whole.
#pragma once

#include "heap/registry.h"

namespace pagewell {

/// Lets each heap of that kind, open or not, use host memory: PAGEWELL_SPILL_LIMIT, or else half of the machine's or
/// the cgroup's. The first spill prints a warning.
void enable_spill(DeviceKind kind);

/// Moves spilled pages to the device, as far as there is room, and returns how much is left in host memory. It waits
/// for the device, and no other thread may use the heap's blocks meanwhile. Not during a capture.
Bytes unspill(Heap& heap);
Bytes unspill_all();

}  // namespace pagewell
