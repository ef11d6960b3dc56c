// Checks of the arguments that several functions of the C interface take.
#pragma once

#include "heap/registry.h"
#include "pagewell/pagewell.h"

namespace pagewell::capi {

inline Device checked_device(pagewell_device device) {
  if (device.kind == PAGEWELL_CPU && device.index == 0) return {DeviceKind::host, 0};
  if ((device.kind == PAGEWELL_CUDA || device.kind == PAGEWELL_ASCEND) && device.index >= 0 &&
      device.index < max_devices) {
    return {device.kind == PAGEWELL_CUDA ? DeviceKind::cuda : DeviceKind::ascend, device.index};
  }
  throw Error{Code::invalid_argument,
              concat("there is no device of kind ", device.kind, " and index ", device.index,
                     ". Use {PAGEWELL_CPU, 0}, or {PAGEWELL_CUDA, N} or {PAGEWELL_ASCEND, N} with N from 0 to ",
                     max_devices - 1, ".")};
}

template <class Result>
Result& output(Result* place, const char* name) {
  if (place == nullptr) {
    throw Error{Code::invalid_argument, concat("`", name, "` is NULL. Pass the address of a variable for the result.")};
  }
  return *place;
}

}  // namespace pagewell::capi
