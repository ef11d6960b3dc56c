#pragma once

#include <string>

#include "heap/registry.h"

namespace pagewell::bindings {

/// PyTorch's name for the kind.
inline const char* name_of(DeviceKind kind) { return kind == DeviceKind::host ? "cpu" : "cuda"; }

inline Device device_named(const std::string& kind, int index) {
  if (kind == "cpu" && index == 0) return {DeviceKind::host, 0};
  if (kind == "cuda" && index >= 0 && index < max_devices) return {DeviceKind::cuda, index};
  throw Error{Code::invalid_argument, concat("there is no device '", kind, ":", index,
                                             "'. Use 'cpu', or 'cuda:N' with N from 0 to ", max_devices - 1, ".")};
}

}  // namespace pagewell::bindings
