#include "heap/registry.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>

namespace pagewell {
namespace {

constexpr std::size_t kinds = kind_names.size();

// All trivially destructible, so that they still work while the process exits.
std::mutex opening;
std::array<std::array<std::atomic<Heap*>, max_devices>, kinds> heaps{};
std::array<Device, kinds * max_devices> order{};
std::size_t open_count = 0;
std::array<void (*)(Device, Heap&), 4> opening_hooks{};
std::size_t hook_count = 0;

std::span<const Device> opened() { return {order.data(), open_count}; }

void lock_all() {
  opening.lock();
  for (const Device device : opened()) find_heap(device)->lock();
}

void unlock_all() {
  for (const Device device : opened()) find_heap(device)->unlock();
  opening.unlock();
}

[[maybe_unused]] const bool fork_handlers = (guard_heaps_against_fork(), true);

bool in_range(Device device) { return device.index >= 0 && device.index < max_devices; }

std::atomic<Heap*>& entry(Device device) { return heaps[raw(device.kind)][static_cast<std::size_t>(device.index)]; }

std::unique_ptr<Driver> open_driver(Device device) {
  if (device.kind == DeviceKind::host) return open_host_driver();
  return device.kind == DeviceKind::cuda ? open_cuda_driver(device.index) : open_ascend_driver(device.index);
}

}  // namespace

void guard_heaps_against_fork() {
  [[maybe_unused]] static const int once = pthread_atfork(lock_all, unlock_all, unlock_all);
}

void on_opening(void (*hook)(Device, Heap&)) { opening_hooks.at(hook_count++) = hook; }

Heap* find_heap(Device device) noexcept {
  return in_range(device) ? entry(device).load(std::memory_order_acquire) : nullptr;
}

Heap& open_heap(Device device) {
  if (Heap* const heap = find_heap(device)) return *heap;
  const bool host = device.kind == DeviceKind::host;
  if (!in_range(device) || (host && device.index != 0)) {
    throw Error{Code::unavailable,
                "there is no ",
                name_of(device.kind),
                " device number ",
                device.index,
                ". Use ",
                host ? "0." : "the number of a visible device."};
  }
  const std::scoped_lock lock{opening};
  if (Heap* const heap = find_heap(device)) return *heap;
  auto made = std::make_unique<Heap>(open_driver(device));
  // The first hook runs last, so it alone may keep the heap: no other can fail after it.
  for (std::size_t hook = hook_count; hook-- > 0;) opening_hooks.at(hook)(device, *made);
  Heap* const heap = made.release();
  order.at(open_count++) = device;
  entry(device).store(heap, std::memory_order_release);
  return *heap;
}

std::vector<Device> open_devices() {
  const std::scoped_lock lock{opening};
  return {opened().begin(), opened().end()};
}

}  // namespace pagewell
