// One device's heap, as a thing to page out and in.
#pragma once

#include "heap/heap.h"
#include "move/pager.h"
#include "turns/standing.h"

namespace pagewell::turns {

struct Seat {
  DeviceKey device{};
  Heap* heap = nullptr;
  Budget* budget = nullptr;

  Pager::Figures figures{};      // As of the start of the tick, unless the process runs.
  std::optional<Bytes> level{};  // The lowest that has been ordered lately.
  Bytes dropped{};               // The idle pages that it had when it stopped. A busy program will want them again.
  bool has_borrowed = false;

  [[nodiscard]] Pager& pager() const { return heap->pager(); }
};

}  // namespace pagewell::turns
