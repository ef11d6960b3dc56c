#include "region/spill.h"

#include <atomic>
#include <cstdio>

#include "base/environment.h"
#include "base/size_text.h"
#include "heap/suspension.h"
#include "region/staging.h"

namespace pagewell {
namespace {

std::array<std::atomic<Bytes>, kind_names.size()> limits{};

void warn_once(const Driver& driver) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  (void)std::fprintf(stderr,
                     "pagewell: the budget or the memory of %s is used up, so some tensors are in host memory, where "
                     "they are slower.\n",
                     driver.name().c_str());
}

void apply_limit(Device device, Heap& heap) { heap.set_spill_limit(limits.at(raw(device.kind)), warn_once); }

[[maybe_unused]] const bool hooked = (on_opening(apply_limit), true);

}  // namespace

void enable_spill(DeviceKind kind) {
  if (kind == DeviceKind::ascend)
    throw Error{Code::unavailable, "an NPU cannot spill to host memory. Run without spill."};
  const std::string named = environment_variable("PAGEWELL_SPILL_LIMIT");
  const Bytes total = host_memory().total;
  limits.at(raw(kind)) =
      named.empty() ? total / 2 : std::min(parse_amount(named, "PAGEWELL_SPILL_LIMIT").of(total), total);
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
  if (!suspension.has_spilled()) return 0_B;
  suspension.quiesce();
  const Staging staging{heap.driver(), 1};
  return suspension.unspill(staging.of(0, 0_B).start);
}

}  // namespace pagewell
