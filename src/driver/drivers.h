// The drivers that pagewell ships. Nothing touches a device until one is opened.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "driver/driver.h"

namespace pagewell {

enum class DeviceKind : std::uint8_t { host, cuda, ascend };

/// PyTorch's names for the kinds, in their order.
inline constexpr std::array kind_names{"cpu", "cuda", "npu"};
constexpr const char* name_of(DeviceKind kind) { return kind_names.at(raw(kind)); }

/// Devices of one kind are numbered below this, as in PyTorch.
inline constexpr int max_devices = 128;

struct Device {
  DeviceKind kind = DeviceKind::host;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// The machine's own memory, private to the process: a forked child gets it copy-on-write.
std::unique_ptr<Driver> open_host_driver();
/// `handler` runs on a thread that has faulted on memory which such a driver's `Guard` watches or has watched. It says
/// whether the access can be tried again.
void on_host_fault(bool (*handler)(Address address));

/// Loads `libcuda.so.1` and retains the device's primary context. `Code::unavailable` if either is missing.
std::unique_ptr<Driver> open_cuda_driver(int index);
/// The number of the visible device with this `Driver::uuid`. It creates no context.
std::optional<int> find_cuda_device(const std::string& uuid);
/// Has the driver of that device refuse every call from now on, since the program is destroying its context.
void close_cuda_device(int index);

struct Toolchain;
/// Has GPUs compress their backups from now on, with kernels that this compiles at the first pause. Null ends that.
void compress_cuda_backups(const Toolchain* toolchain);

/// The `Driver::uuid` of a visible device. It creates no context.
std::string cuda_uuid(int index);

/// Has NVIDIA's driver take another process's contexts off their devices, or put them back. Each does nothing if that
/// is done already, and throws if the driver will not.
void release_cuda_contexts(int pid);
void restore_cuda_contexts(int pid);
bool lacks_cuda_contexts(int pid);

/// While one lives, what this thread allocates through CUDA comes from the driver, even where the heap serves such
/// calls.
class PastTheHeap {
 public:
  PastTheHeap();
  PastTheHeap(const PastTheHeap&) = delete;
  PastTheHeap& operator=(const PastTheHeap&) = delete;
  ~PastTheHeap();

 private:
  bool before_ = false;
};

/// Loads Ascend's ACL library and keeps the device's default context. `Code::unavailable` if either is missing.
std::unique_ptr<Driver> open_ascend_driver(int index);

/// A device with no memory behind its addresses and no work in its streams.
std::unique_ptr<Driver> open_simulated_driver(Capabilities capabilities, Bytes total);

/// What the CUDA driver declares on a device with the usual 2 MiB granularity.
inline constexpr Capabilities cuda_capabilities{.alignment = 512_B,
                                                .small_page = 2_MiB,
                                                .large_page = 32_MiB,
                                                .largest_reservation = 16384_GiB,
                                                .aliasing = true,
                                                .asynchronous = true,
                                                .overcommits = false,
                                                .host_pages = true,
                                                .giant_page = 128_MiB,
                                                .giant_from = 2_GiB};

/// ACL reserves at most 128 GiB a call, of which alignment takes a page.
constexpr Capabilities ascend_capabilities(Bytes granularity = 2_MiB) {
  return {.alignment = 512_B,
          .small_page = granularity,
          .large_page = granularity * 16,
          .largest_reservation = 128_GiB - granularity * 16,
          .aliasing = false,
          .asynchronous = true,
          .overcommits = false,
          .record_all_waits = true,
          .padding = 32_B};
}

}  // namespace pagewell
