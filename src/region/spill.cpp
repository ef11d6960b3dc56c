#include "region/spill.h"

#include "heap/suspension.h"
#include "region/staging.h"

namespace pagewell {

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
