// Spilling through the C interface.
#include "runtime/spill.h"

#include "frontend/capi/arguments.h"
#include "frontend/capi/boundary.h"

using namespace pagewell::capi;

pagewell_status pagewell_enable_spill(int32_t kind) {
  return guarded([&] { pagewell::enable_spill(checked_device({.kind = kind, .index = 0}).kind); });
}

pagewell_status pagewell_begin_no_spill() { return guarded(pagewell::forbid_spill); }
pagewell_status pagewell_end_no_spill() { return guarded(pagewell::allow_spill); }

pagewell_status pagewell_unspill(uint64_t* left) {
  return guarded([&] {
    uint64_t& result = output(left, "left");
    result = raw(pagewell::unspill_all());
  });
}
