#include "region/margin.h"

#include <atomic>

namespace pagewell {
namespace {

std::atomic<Bytes> region_margin{};

}  // namespace

void set_region_margin(Bytes margin) { region_margin = margin; }

Address allocate_outside_margin(Heap& heap, const Request& request) {
  const Bytes margin = region_margin.load(std::memory_order_relaxed);
  if (margin == 0_B) return heap.allocate(request);
  // Only the placement shows whether a block needs new pages, and asking the device for every block would be slow.
  const std::uint64_t held = heap.stats().held_bytes.all.current;
  const Address address = heap.allocate(request);
  if (heap.stats().held_bytes.all.current <= held) return address;
  try {
    const Bytes left = heap.driver().memory().free;
    if (left >= margin) return address;
    throw Error{Code::out_of_memory, concat("cannot allocate ", request.size, " in a region: it would leave ", left,
                                            " free on ", heap.driver().name(), ", and memory_margin_bytes is ", margin,
                                            ". Free some memory, or lower it.")};
  } catch (...) {
    heap.free(address);
    heap.trim();  // Or a second try would find the pages idle, and succeed.
    throw;
  }
}

}  // namespace pagewell
