#include "region/spill.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/size_text.h"
#include "heap/suspension.h"
#include "region/staging.h"

namespace pagewell {
namespace {

std::array<std::atomic<Bytes>, kind_names.size()> limits{};
std::atomic<bool> stocking{false};
std::atomic<bool> exiting{false};
std::atomic<int> stockers{0};

/// On a thread of its own. Exit waits for the driver call that it is in.
void stock(Device device) {
  open_devices();  // Waits for the heap to finish opening, which may fail.
  Heap* const heap = find_heap(device);
  attempt([&] {
    // The driver has one lock for memory calls, and the pause lets the program's own through.
    while (heap != nullptr && !exiting && heap->stock_host_page())
      std::this_thread::sleep_for(std::chrono::microseconds{200});
  });
  --stockers;
}

void start_stocking(Device device) {
  static const pid_t owner = getpid();
  [[maybe_unused]] static const int at_exit = std::atexit([] {
    exiting = true;
    while (stockers != 0 && getpid() == owner) std::this_thread::yield();
  });
  ++stockers;
  if (!attempt([&] { std::thread{stock, device}.detach(); })) --stockers;
}

void warn_once(const Driver& driver) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  (void)std::fprintf(stderr, "pagewell: %s is full, so some tensors are in host memory, where they are slower.\n",
                     driver.name().c_str());
}

void apply_limit(Device device, Heap& heap) {
  heap.set_spill_limit(limits.at(raw(device.kind)), warn_once);
  if (stocking && device.kind == DeviceKind::cuda) start_stocking(device);
}

[[maybe_unused]] const bool hooked = (on_opening(apply_limit), true);

}  // namespace

void enable_spill(DeviceKind kind, bool likely) {
  if (kind == DeviceKind::ascend)
    throw Error{Code::unavailable, "an NPU cannot spill to host memory. Run without spill."};
  const char* const named = std::getenv("PAGEWELL_SPILL_LIMIT");
  const Bytes total = host_memory().total;
  const bool chosen = named != nullptr && *named != '\0';
  limits.at(raw(kind)) = chosen ? std::min(parse_amount(named, "PAGEWELL_SPILL_LIMIT").of(total), total) : total / 2;
  if (kind == DeviceKind::cuda) stocking = likely;
  for (const Device device : open_devices()) apply_limit(device, *find_heap(device));
}

Bytes unspill_all() {
  Bytes left{};
  for (const Device device : open_devices()) left += unspill(*find_heap(device));
  return left;
}

Bytes unspill(Heap& heap) {
  Suspension suspension{heap};
  if (suspension.capturing()) {
    throw Error{Code::wrong_state, "cannot move spilled memory during a graph capture. End the capture first."};
  }
  if (suspension.spilled_bytes() == 0_B) return 0_B;
  suspension.quiesce();
  const Staging staging{heap.driver(), 1};
  Copier& copier = heap.driver().copier();
  suspension.unspill(
      [&](Range page) {
        copier.copy_to_host(staging.of(0, page.size).start, page);
        copier.finish();
      },
      [&](Range page) {
        copier.copy_from_host(page, staging.of(0, page.size).start);
        copier.finish();
      });
  return suspension.spilled_bytes();
}

}  // namespace pagewell
