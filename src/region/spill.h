// Spilling, for the process as a whole.
#pragma once

#include "heap/heap.h"

namespace pagewell {

/// PAGEWELL_SPILL_LIMIT, or else half of the machine's or the cgroup's memory.
Bytes default_spill_limit();

/// Moves spilled pages to the device, as far as there is room, and returns how much is left in host memory. It waits
/// for the device, and no other thread may use the heap's blocks meanwhile. Not during a capture.
Bytes unspill(Heap& heap);

}  // namespace pagewell
