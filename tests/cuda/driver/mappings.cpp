#include "mappings.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <iterator>
#include <span>
#include <utility>

#include "call.h"
#include "counters.h"

namespace cuda_double {
namespace {

constexpr int no_memory = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

auto& mappings = *new std::map<CUdeviceptr, Mapping>;
auto& reservations = *new std::map<CUdeviceptr, std::size_t>;

CUdeviceptr take_addresses(std::size_t size, std::size_t alignment) {
  void* const padded = mmap(nullptr, size + alignment, PROT_NONE, no_memory, -1, 0);
  require(padded != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  const std::size_t skipped = alignment - (to_address(padded) % alignment);
  munmap(padded, skipped);
  munmap(to_pointer(to_address(padded) + skipped + size), alignment - skipped);
  return to_address(padded) + skipped;
}

void place(CUdeviceptr start, Mapping mapping, int protection) {
  const Allocation& memory = *mapping.allocation;
  require(mmap(to_pointer(start), memory.size, protection, MAP_SHARED | MAP_FIXED, memory.file, 0) != MAP_FAILED,
          CUDA_ERROR_OUT_OF_MEMORY);
  mappings[start] = std::move(mapping);
}

bool in_one_reservation(CUdeviceptr start, std::size_t size) {
  const auto next = reservations.upper_bound(start);
  return next != reservations.begin() && start + size <= std::prev(next)->first + std::prev(next)->second;
}

bool unmapped(CUdeviceptr start, std::size_t size) {
  return find_mapping(start) == nullptr && mappings.lower_bound(start) == mappings.lower_bound(start + size);
}

/// Whether whole mappings of one reservation fill the range.
bool tiled(CUdeviceptr start, std::size_t size) {
  CUdeviceptr at = start;
  while (at < start + size && mappings.contains(at)) at += mappings.at(at).allocation->size;
  return size != 0 && at == start + size && in_one_reservation(start, size);
}

int protection_of(const Mapping& mapping) {
  const CUmemAccess_flags widest = *std::ranges::max_element(mapping.access);
  if (widest == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return PROT_READ | PROT_WRITE;
  return widest == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : PROT_NONE;
}

}  // namespace

void* to_pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }  // NOLINT(performance-no-int-to-ptr)
CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

const std::pair<const CUdeviceptr, Mapping>* find_mapping(CUdeviceptr address) {
  auto found = mappings.upper_bound(address);
  if (found == mappings.begin()) return nullptr;
  --found;
  return address - found->first < found->second.allocation->size ? &*found : nullptr;
}

bool accessible(CUdevice device, CUdeviceptr start, std::size_t size, CUmemAccess_flags needed) {
  for (CUdeviceptr at = start; at < start + size;) {
    const auto* const found = find_mapping(at);
    if (found == nullptr || found->second.access.at(device) < needed) return false;
    at = found->first + found->second.allocation->size;
  }
  return true;
}

CUdeviceptr map_anywhere(std::shared_ptr<Allocation> allocation, MadeBy made_by, CUdevice device) {
  const CUdeviceptr start = take_addresses(allocation->size, granule);
  Mapping mapping{.allocation = std::move(allocation), .made_by = made_by};
  mapping.access.at(device) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  place(start, std::move(mapping), PROT_READ | PROT_WRITE);
  return start;
}

void unmap_whole(CUdeviceptr start, MadeBy made_by) {
  forbid_unless(mappings.contains(start) && mappings.at(start).made_by == made_by,
                "memory was freed twice, or by the wrong call");
  munmap(to_pointer(start), mappings.at(start).allocation->size);
  mappings.erase(start);
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuMemAddressReserve(CUdeviceptr* start, std::size_t size, std::size_t alignment, CUdeviceptr /*hint*/,
                             unsigned long long flags) {
  return call([&] {
    require(size != 0 && size % granule == 0 && (alignment == 0 || std::has_single_bit(alignment)) && flags == 0);
    *start = take_addresses(size, std::max(alignment, granule));
    reservations[*start] = size;
    ++counters.allocations;
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, std::size_t size) {
  return call([&] {
    forbid_unless(reservations.contains(start) && reservations.at(start) == size && unmapped(start, size),
                  "addresses were freed that are not one whole reservation with nothing mapped");
    munmap(to_pointer(start), size);
    reservations.erase(start);
    --counters.allocations;
  });
}

/// No device has access until it is granted.
CUresult cuMemMap(CUdeviceptr start, std::size_t size, std::size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return call([&] {
    const auto allocation = allocation_of(handle);
    forbid_unless(size == allocation->size && offset == 0 && flags == 0, "a mapping is not of one whole allocation");
    forbid_unless(start % granule == 0 && in_one_reservation(start, size) && unmapped(start, size),
                  "a mapping is not at free, aligned addresses of one reservation");
    place(start, {.allocation = allocation}, PROT_NONE);
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, std::size_t size, const CUmemAccessDesc* grants, std::size_t count) {
  return call([&] {
    forbid_unless(count != 0 && tiled(start, size), "access was set on a range that whole mappings do not fill");
    for (auto at = mappings.find(start); at != mappings.lower_bound(start + size); ++at) {
      Mapping& mapping = at->second;
      for (const CUmemAccessDesc& grant : std::span{grants, count}) {
        require(grant.location.type == CU_MEM_LOCATION_TYPE_DEVICE);
        require(mapping.allocation->reachable_from(grant.location.id), CUDA_ERROR_INVALID_DEVICE);
        mapping.access.at(grant.location.id) = grant.flags;
      }
      require(mprotect(to_pointer(at->first), mapping.allocation->size, protection_of(mapping)) == 0);
    }
  });
}

/// It waits for no work.
CUresult cuMemUnmap(CUdeviceptr start, std::size_t size) {
  return call([&] {
    forbid_unless(tiled(start, size), "a range was unmapped that whole mappings do not fill");
    mappings.erase(mappings.find(start), mappings.lower_bound(start + size));
    require(mmap(to_pointer(start), size, PROT_NONE, no_memory | MAP_FIXED, -1, 0) != MAP_FAILED);
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return call([&] {
    const auto* const found = find_mapping(to_address(address));
    require(found != nullptr && found->second.made_by == MadeBy::map);
    *handle = add_handle(found->second.allocation);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  return call([&] {
    const auto* const found = find_mapping(address);
    require(found != nullptr, CUDA_ERROR_NOT_FOUND);
    if (base != nullptr) *base = found->first;
    if (size != nullptr) *size = found->second.allocation->size;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    const auto* const found = find_mapping(address);
    require(found != nullptr);
    if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) {
      *static_cast<int*>(value) = found->second.made_by == MadeBy::plain_allocation ? 1 : 0;
      return;
    }
    require(attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
    // For mapped pages, it is the whole reservation's.
    const bool paged = found->second.made_by == MadeBy::map;
    *static_cast<CUdeviceptr*>(value) = paged ? std::prev(reservations.upper_bound(address))->first : found->first;
  });
}

CUresult cuPointerSetAttribute(const void* /*value*/, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] { require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && find_mapping(address) != nullptr); });
}
