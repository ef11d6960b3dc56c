#include "runtime/spill.h"

#include <atomic>
#include <cstdio>

#include "base/environment.h"
#include "base/host_memory.h"
#include "base/size_text.h"
#include "runtime/runtime.h"

namespace pagewell {
namespace {

std::atomic<int> forbidding{0};

void warn_once(const Driver& driver) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  (void)std::fprintf(stderr,
                     "pagewell: the budget or the memory of %s is used up, so some tensors are in host memory, where "
                     "they are slower.\n",
                     driver.name().c_str());
}

}  // namespace

void apply_spill_limit(const Options& options, DeviceKind kind, Heap& heap) {
  heap.set_spill_limit(options.spill_limits.at(raw(kind)), warn_once, &forbidding);
}

void enable_spill(DeviceKind kind) {
  if (kind == DeviceKind::ascend) {
    throw Error{Code::unavailable, "an NPU cannot spill to host memory. Run without spill."};
  }
  const std::string named = environment_variable("PAGEWELL_SPILL_LIMIT");
  const Bytes total = host_memory().total;
  Options& options = runtime().options();
  options.spill_limits.at(raw(kind)) =
      named.empty() ? total / 2 : std::min(parse_amount(named, "PAGEWELL_SPILL_LIMIT").of(total), total);
  for (const Device device : open_devices()) apply_spill_limit(options, device.kind, *find_heap(device));
}

void forbid_spill() { ++forbidding; }

void allow_spill() {
  for (int count = forbidding; count > 0;) {
    if (forbidding.compare_exchange_weak(count, count - 1)) return;
  }
  throw Error{Code::wrong_state, "no_spill has not begun. End it once for each time that it begins."};
}

Bytes unspill_all() {
  Bytes left{};
  for (Heap* heap : runtime().heaps().all()) left += heap->unspill();
  return left;
}

}  // namespace pagewell
