// The process's heaps, seen from Python. No call here opens one.
//
// Every call lets go of the GIL first: a thread that holds a heap's lock may be waiting for the device, or for the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "heap/registry.h"

namespace nb = nanobind;

namespace pagewell {
namespace {

Device device_named(const std::string& kind, int index) {
  if (kind == "cpu" && index == 0) return {DeviceKind::host, 0};
  if (kind == "cuda" && index >= 0 && index < max_devices) return {DeviceKind::cuda, index};
  throw Error{Code::invalid_argument, concat("there is no device '", kind, ":", index,
                                             "'. Use 'cpu', or 'cuda:N' with N from 0 to ", max_devices - 1, ".")};
}

std::map<std::string, std::uint64_t> stats(const std::string& kind, int index) {
  const Heap* heap = find_heap(device_named(kind, index));
  const Stats now = heap != nullptr ? heap->stats() : Stats{};
  return {
      {"live_bytes", now.live_bytes.all.current},
      {"held_bytes", now.held_bytes.all.current},
      {"peak_live_bytes", now.live_bytes.all.peak},
      {"peak_held_bytes", now.held_bytes.all.peak},
      {"idle_bytes", raw(now.idle_bytes)},
      {"pinned_bytes", raw(now.pinned_bytes)},
      {"driver_calls", now.driver_calls},
      {"highest_live_bytes", raw(now.highest_live_bytes)},
      {"highest_held_bytes", raw(now.highest_held_bytes)},
      {"pages_mapped", now.pages_mapped},
      {"event_calls", now.event_calls},
      {"host_waits", now.host_waits},
  };
}

std::vector<std::pair<std::string, int>> devices() {
  std::vector<std::pair<std::string, int>> names;
  for (const Device device : open_devices()) {
    names.emplace_back(device.kind == DeviceKind::host ? "cpu" : "cuda", device.index);
  }
  return names;
}

void trim() {
  for (const Device device : open_devices()) find_heap(device)->trim();
}

}  // namespace
}  // namespace pagewell

void bind_heap(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.def("stats", pagewell::stats, nb::arg("kind"), nb::arg("index"), Unlocked{});
  module.def("devices", pagewell::devices, Unlocked{});
  module.def("trim", pagewell::trim, Unlocked{});
}
