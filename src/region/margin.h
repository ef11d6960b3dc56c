// Device memory that allocations in regions must leave free, as `pagewell.memory_saver` offers.
#pragma once

#include "heap/heap.h"

namespace pagewell {

/// For every device. Zero at first. A resume ignores it.
void set_region_margin(Bytes margin);

/// `Heap::allocate` for a request in a region: `Code::out_of_memory` too if it would take pages from the margin.
Address allocate_outside_margin(Heap& heap, const Request& request);

inline Address allocate_heeding_margin(Heap& heap, const Request& request) {
  return request.region == RegionId{} ? heap.allocate(request) : allocate_outside_margin(heap, request);
}

}  // namespace pagewell
