// Physical memory. Each allocation is a file in memory, so that it can be mapped twice and sent to another process.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <optional>

namespace cuda_double {

inline constexpr std::size_t granule = std::size_t{2} << 20U;

/// It lasts while it has a handle or a mapping.
class Allocation {
 public:
  /// On `device`, or else in host memory.
  Allocation(std::size_t bytes, std::optional<CUdevice> device);
  /// Takes over a descriptor of an allocation that another process may have made.
  explicit Allocation(int descriptor);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  /// No device has a path to another's memory.
  [[nodiscard]] bool reachable_from(CUdevice device) const;

  int file = -1;
  std::size_t size = 0;
  int shareable_as = CU_MEM_HANDLE_TYPE_NONE;

 private:
  std::optional<CUdevice> charged_to_;
};

/// Each call takes one more reference, which `cuMemRelease` gives back.
CUmemGenericAllocationHandle add_handle(const std::shared_ptr<Allocation>& allocation);
std::shared_ptr<Allocation> allocation_of(CUmemGenericAllocationHandle handle);

}  // namespace cuda_double
