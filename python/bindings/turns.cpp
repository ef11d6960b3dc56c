// pagewell._core.turns: pausing and resuming whole processes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "parts.h"
#include "runtime/paging.h"
#include "signals.h"
#include "turns/remote.h"

namespace pagewell::bindings {
namespace {

using namespace nb::literals;

std::vector<turns::Paged> pause_whole(const std::vector<int>& pids, bool to_disk, bool releasing, bool until_used) {
  const turns::Command how{.to_disk = static_cast<std::uint8_t>(to_disk),
                           .until_used = static_cast<std::uint8_t>(until_used),
                           .releasing = static_cast<std::uint8_t>(releasing)};
  return turns::pause_processes(pids, how, run_signal_handlers);
}

const Part turns_part{[](nb::module_& core) {
  using turns::Paged;
  nb::module_ module = core.def_submodule("turns");
  nb::class_<Paged>(module, "Paged")
      .def_ro("pid", &Paged::pid)
      .def_prop_ro("out_bytes", [](const Paged& paged) { return raw(paged.out); })
      .def_prop_ro("resident_bytes", [](const Paged& paged) { return raw(paged.resident); })
      .def_ro("paused", &Paged::paused)
      .def_ro("released", &Paged::released);
  module.def("look", [](int pid) { return turns::look_at(pid, run_signal_handlers); }, "pid"_a, Unlocked{});
  module.def("pause", pause_whole, "pids"_a, "to_disk"_a = false, "releasing"_a = false, "until_used"_a = false,
             Unlocked{});
  module.def(
      "resume",
      [](const std::vector<int>& pids, double seconds) { turns::resume_processes(pids, seconds, run_signal_handlers); },
      "pids"_a, "timeout"_a, Unlocked{});
  module.def("release_contexts", release_cuda_contexts, "pid"_a, Unlocked{});
  module.def("lacks_contexts", lacks_cuda_contexts, "pid"_a, Unlocked{});
  module.def("restore_contexts", restore_cuda_contexts, "pid"_a, Unlocked{});
  module.def("can_page_out", can_page_out);
  module.def("is_paused_until_used", is_paused_until_used);
}};

}  // namespace
}  // namespace pagewell::bindings
