#include "heap/host_pages.h"

namespace pagewell {

void HostPages::create(Bytes size, std::size_t count, std::vector<PageHandle>& handles) {
  if (stats_->host_held_bytes + size * count > limit) {
    throw Error{Code::out_of_memory, "that would pass the limit of ", limit, " on host memory (PAGEWELL_SPILL_LIMIT)"};
  }
  handles.reserve(handles.size() + count);
  for (; count != 0; --count) {
    ++stats_->driver_calls;
    handles.push_back(driver_->create_on_host(size));
    stats_->host_held_bytes += size;
  }
}

}  // namespace pagewell
