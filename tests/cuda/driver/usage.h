// How much of each device is in use. With DOUBLE_MACHINE, the processes that name one file share the devices.
#pragma once

#include <cuda.h>

#include <cstddef>

namespace cuda_double {

/// DOUBLE_MEMORY_MIB, or else 1 GiB.
std::size_t total_bytes();
std::size_t free_bytes(CUdevice device);
/// Fails with `CUDA_ERROR_OUT_OF_MEMORY`.
void charge(CUdevice device, std::size_t size);
void refund(CUdevice device, std::size_t size);
/// What a context takes. It is nothing unless the devices are shared.
std::size_t context_bytes();

}  // namespace cuda_double
