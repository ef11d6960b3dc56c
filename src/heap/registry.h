// The process's heaps, one a device. They are never destroyed, since tensors are freed until the very end, and a fork
// leaves none of them locked.
#pragma once

#include <vector>

#include "driver/drivers.h"
#include "heap/heap.h"

namespace pagewell {

/// Devices of one kind are numbered below this, as in PyTorch.
inline constexpr int max_devices = 128;

/// The device's heap, opened on first use.
Heap& open_heap(Device device);

/// `hook` sees each heap before anything else does. If it throws, the heap stays closed. Add it as the library loads.
void on_opening(void (*hook)(Device device, Heap& heap));

/// Null until the heap is open. Takes no lock and touches no device.
Heap* find_heap(Device device) noexcept;

/// Makes `fork` take the heaps' locks. The library does it as it loads; a layer with a lock above them calls it first.
void guard_heaps_against_fork();

/// The devices whose heaps are open, in the order of opening.
std::vector<Device> open_devices();

}  // namespace pagewell
