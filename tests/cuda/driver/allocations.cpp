#include "allocations.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "call.h"
#include "contexts.h"
#include "counters.h"
#include "devices.h"
#include "usage.h"

namespace cuda_double {
namespace {

auto& handles = *new std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Allocation>>;

/// The file's name tells a process that imports it where the memory is.
std::string file_name(std::optional<CUdevice> device) {
  return "device-" + (device ? std::to_string(physical_gpu(*device)) : "host") + ".";
}

bool is_named(int file, const std::string& name) {
  std::array<char, 256> target{};
  const std::string link = "/proc/self/fd/" + std::to_string(file);
  return readlink(link.c_str(), target.data(), target.size() - 1) > 0 &&
         std::string_view{target.data()}.starts_with("/memfd:" + name);
}

/// The device, or nothing for host memory.
std::optional<CUdevice> checked_location(const CUmemAllocationProp& properties) {
  require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED);
  if (properties.location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
    require(properties.location.id == 0 && properties.allocFlags.gpuDirectRDMACapable == 0);
    return std::nullopt;
  }
  require(properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  require_device(properties.location.id);
  return properties.location.id;
}

}  // namespace

Allocation::Allocation(std::size_t bytes, std::optional<CUdevice> device) : size{bytes}, charged_to_{device} {
  if (device) charge(*device, size);
  file = memfd_create(file_name(device).c_str(), MFD_CLOEXEC);
  forbid_unless(ftruncate(file, static_cast<off_t>(size)) == 0, "the process has no room for another file");
  ++counters.allocations;
}

Allocation::Allocation(int descriptor) : file{descriptor} {
  if (!is_named(file, "device-")) {
    close(file);
    require(false);
  }
  size = static_cast<std::size_t>(lseek(file, 0, SEEK_END));
  ++counters.allocations;
}

// NOLINTNEXTLINE(bugprone-exception-escape): a double that cannot keep its books should end the test.
Allocation::~Allocation() {
  close(file);
  if (charged_to_) refund(*charged_to_, size);
  --counters.allocations;
}

bool Allocation::reachable_from(CUdevice device) const {
  return is_named(file, file_name(device)) || is_named(file, file_name(std::nullopt));
}

CUmemGenericAllocationHandle add_handle(const std::shared_ptr<Allocation>& allocation) {
  // The numbers of files come back, and so do the real driver's handles.
  return handles.emplace(allocation->file + 1, allocation)->first;
}

std::shared_ptr<Allocation> allocation_of(CUmemGenericAllocationHandle handle) {
  forbid_unless(handles.contains(handle), "an allocation's handle was used after its release");
  return handles.find(handle)->second;
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return call([&] {
    *free = free_bytes(current_context()->device);
    *total = total_bytes();
  });
}

CUresult cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*flags*/) {
  return call([&] {
    checked_location(*properties);
    *size = granule;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  return call([&] {
    const std::optional<CUdevice> device = checked_location(*properties);
    const bool fabric = (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0;
    const bool rdma = properties->allocFlags.gpuDirectRDMACapable != 0;
    require(size != 0 && size % granule == 0 && flags == 0);
    require(!has_fault("create") && (device || !has_fault("host")), CUDA_ERROR_NOT_SUPPORTED);
    require(!rdma || !has_fault("rdma"), CUDA_ERROR_INVALID_DEVICE);
    require(!fabric || !has_fault("fabric"), CUDA_ERROR_NOT_PERMITTED);
    require(!device || !has_fault("no_room"), CUDA_ERROR_OUT_OF_MEMORY);
    const auto allocation = std::make_shared<Allocation>(size, device);
    allocation->shareable_as = properties->requestedHandleTypes;
    if (fabric) ++counters.fabric_allocations;
    if (device && !rdma) ++counters.allocations_without_rdma;
    *handle = add_handle(allocation);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call([&] {
    allocation_of(handle);
    handles.erase(handles.find(handle));
  });
}

/// A fabric handle is good only in this process, and while the allocation lasts.
CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return call([&] {
    const auto allocation = allocation_of(handle);
    require((allocation->shareable_as & type) != 0 && flags == 0);
    ++counters.exports;
    int file = allocation->file;
    if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
      if (has_fault("crash")) std::abort();
      wait_until([] { return !has_fault("hang"); });
      file = dup(file);
    }
    std::memcpy(shareable, &file, sizeof file);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  return call([&] {
    const bool fabric = type == CU_MEM_HANDLE_TYPE_FABRIC;
    require(fabric || type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    ++counters.imports;
    auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(shareable));
    if (fabric) std::memcpy(&file, shareable, sizeof file);
    auto allocation = std::make_shared<Allocation>(fcntl(file, F_DUPFD_CLOEXEC, 0));
    if (!fabric && has_fault("other_page")) allocation = std::make_shared<Allocation>(allocation->size, std::nullopt);
    *handle = add_handle(allocation);
  });
}
