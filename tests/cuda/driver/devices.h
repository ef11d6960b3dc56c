// The two devices.
#pragma once

#include <cuda.h>

#include <cstddef>

namespace cuda_double {

inline constexpr int device_count = 2;

void require_device(CUdevice device);

/// The number that every process knows the device by. DOUBLE_FIRST_GPU shifts it, as CUDA_VISIBLE_DEVICES would.
int physical_gpu(CUdevice device);

}  // namespace cuda_double
