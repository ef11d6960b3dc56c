#pragma once

#include "base/finally.h"
#include "driver/driver.h"

namespace pagewell {

/// Blocks until the work queued on every stream of the device has finished. Not during a capture.
inline void wait_for_all(Driver& driver) {
  const Event event = driver.create_event();
  const Finally destroy{[&] { attempt([&] { driver.destroy_event(event); }); }};
  driver.record_all(event);
  driver.wait_on_host(event);
}

}  // namespace pagewell
