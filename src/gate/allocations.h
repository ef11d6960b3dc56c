// `cuMemAlloc` and its kin. Under `pagewell run --all-memory` the heap serves them, and otherwise they are counted.
#pragma once

#include <optional>

#include "gate/next.h"

namespace pagewell::gate {

/// The allocation that the heap has served and that covers the address.
std::optional<Range> find_served(Address address);
/// For a device whose primary context is about to go, with its allocations and its heap. Later ones go to the driver.
void stop_serving(int device);

// `Gate` describes these.

bool pass_through(bool on);

}  // namespace pagewell::gate
