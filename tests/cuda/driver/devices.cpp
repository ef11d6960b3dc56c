#include "devices.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "call.h"
#include "usage.h"

namespace cuda_double {

void require_device(CUdevice device) { require(device >= 0 && device < device_count, CUDA_ERROR_INVALID_DEVICE); }

int physical_gpu(CUdevice device) {
  require_device(device);
  const char* const first = std::getenv("DOUBLE_FIRST_GPU");
  return device + (first != nullptr ? std::stoi(first) : 0);
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuDriverGetVersion(int* version) {
  *version = 13010;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return call([&] { *count = device_count; });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return call([&] {
    require_device(index);
    *device = index;
  });
}

/// The name holds an escape sequence, which must not reach a terminal.
CUresult cuDeviceGetName(char* name, int room, CUdevice device) {
  return call([&] {
    require_device(device);
    std::snprintf(name, static_cast<std::size_t>(room), "Double \x1b[2J");
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return call([&] { std::memset(uuid, 0xa0 + physical_gpu(device), sizeof *uuid); });
}

CUresult cuDeviceTotalMem(std::size_t* total, CUdevice device) {
  return call([&] {
    require_device(device);
    *total = total_bytes();
  });
}

/// Every feature is advertised, even one that DOUBLE_FAULT breaks.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([&] {
    require_device(device);
    switch (attribute) {
      case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
        *value = 1;
        break;
      case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
        *value = has_fault("grace") ? 1 : 0;
        break;
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = 2;
        break;
      case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
        *value = -1;  // As on a machine without NUMA.
        break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        require(has_fault("hopper"));  // Otherwise no kernels are compiled, since they run slowly on the host.
        *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
        break;
      default:
        require(false);
    }
  });
}
