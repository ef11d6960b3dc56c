// Explains a request that cannot be met.
#include "heap/state.h"

namespace pagewell {

Bytes HeapState::pinned_bytes() {
  Bytes pinned{};
  for_each_arena([&](const Arena& arena) { pinned += arena.pinned || arena.source != nullptr ? arena.backed : 0_B; });
  return pinned;
}

void HeapState::refuse(const Request& request, const std::string& cause) {
  const Bytes requested = request.size;
  ++stats.failures;
  const Bytes held{stats.held_bytes.all.current};
  const Bytes pinned = pinned_bytes();
  std::string device;
  bool crowded = false;
  attempt([&] {
    const DeviceMemory memory = driver->memory();
    const Bytes outside = excess(memory.total - memory.free, held);
    crowded = outside >= requested && excess(memory.free, driver->capabilities().large_page) < requested;
    device = concat(" The device has ", memory.free, " free of ", memory.total, "; ", outside,
                    " is in use outside this heap.");
  });

  if (stats.spilled_bytes.current != 0)
    device += concat(" ", Bytes{stats.spilled_bytes.current}, " has spilled to the host.");
  bool capped = false;
  if (Budget* const budget = pages.budget()) {
    attempt([&] {
      device += budget->neighbours();
      capped = budget->capped();
    });
  }

  const bool possible = requested <= largest_block;
  std::string remedy = possible ? "Free some tensors or use smaller ones" : "Check how the size was computed";
  if (possible && pages.limit) remedy += concat(", or raise the limit of ", *pages.limit);
  if (possible && capped) remedy += ", or raise the budget";
  if (possible && pinned >= requested) remedy += ", or delete graphs and memory pools that are no longer needed";
  if (possible && !pages.limit && crowded) remedy += ", or stop other programs on the device";
  if (possible && capabilities.asynchronous && capabilities.host_pages && pages.host_limit == 0_B &&
      may_spill(request)) {
    remedy += ", or let tensors spill to host memory with `pagewell run --spill`";
  }
  if (capturing() && stats.idle_bytes > 0_B) {
    remedy += ". Idle pages may be out of reach during a graph capture: empty the cache before it";
  }
  throw Error{Code::out_of_memory,
              "Tried to allocate ",
              requested,
              " on ",
              driver->name(),
              ", but ",
              cause,
              ". pagewell holds ",
              held,
              ": ",
              Bytes{stats.live_bytes.all.current},
              " live, ",
              stats.idle_bytes,
              " idle, ",
              pinned,
              " pinned by graphs and memory pools.",
              device,
              " The heap is unchanged. ",
              remedy,
              "."};
}

}  // namespace pagewell
