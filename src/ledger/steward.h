// The thread that speaks for a heap in the ledger, so that the warm path need not: it publishes the heap's usage, and
// gives idle pages back when a neighbour asks.
#pragma once

#include <array>
#include <thread>

#include "ledger/member.h"
#include "region/regions.h"

namespace pagewell::ledger {

/// It takes no signal, never keeps the process from exiting, and does nothing once exit has begun.
class Steward {
 public:
  Steward(Member& member, Heap& heap, const Regions& regions);

 private:
  void run(const std::stop_token& stop);
  void publish(bool anew);
  void answer();

  Member* member_;
  Heap* heap_;
  const Regions* regions_;
  std::array<std::uint64_t, 6> published_{};
  bool sparing_ = false;
  std::jthread thread_;
};

}  // namespace pagewell::ledger
