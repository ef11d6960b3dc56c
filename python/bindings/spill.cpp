// pagewell._core.spill
#include "runtime/spill.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "device.h"
#include "parts.h"

namespace pagewell::bindings {
namespace {

const Part spill_part{[](nb::module_& core) {
  nb::module_ module = core.def_submodule("spill");
  module.def("enable", [](const std::string& kind) { enable_spill(device_named(kind, 0).kind); }, Unlocked{});
  module.def("forbid", forbid_spill);
  module.def("allow", allow_spill);
  module.def("unspill", [] { return raw(unspill_all()); }, Unlocked{});
}};

}  // namespace
}  // namespace pagewell::bindings
