// The supply of pages in host memory, for spilling.
#pragma once

#include <vector>

#include "driver/driver.h"
#include "heap/stats.h"

namespace pagewell {

class HostPages {
 public:
  HostPages(Driver& driver, Stats& stats) : driver_{&driver}, stats_{&stats} {}

  /// Appends `count` new pages to `handles`. After a failure, those that it did append are the caller's too.
  void create(Bytes size, std::size_t count, std::vector<PageHandle>& handles);
  void count_returned(Bytes size) { stats_->host_held_bytes -= size; }

  Bytes limit{};  // Zero: the heap does not spill.

 private:
  Driver* driver_;
  Stats* stats_;
};

}  // namespace pagewell
