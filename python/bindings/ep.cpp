// pagewell._core.ep: one rank's exchange, and the argument of its calls. ep_transfer.h says how that is filled.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "device.h"
#include "ep/exchange.h"
#include "ep_transfer.h"
#include "parts.h"
#include "runtime/expert_host.h"

namespace pagewell::bindings {
namespace {

using namespace nb::literals;
using ep::Call;
using ep::Exchange;
using ep::Queue;
using ep::Shape;
using Seconds = std::chrono::duration<double>;
using Tensor = nb::ndarray<nb::pytorch, std::uint8_t>;

/// An attribute that takes a tensor or None, and keeps only its address.
template <class Pointer>
void tensor(nb::class_<Call>& type, const char* name, Pointer Call::* field) {
  type.def_prop_rw(
      name, [field](const Call& call) { return raw(to_address(call.*field)); },
      [field](Call& call, nb::handle value) { call.*field = static_cast<Pointer>(transfer::data_of(value)); },
      nb::for_setter("value"_a.none()));
}

void bind_shape(nb::module_& module) {
  nb::enum_<ep::Verb>(module, "Verb")
      .value("dispatch", ep::Verb::dispatch)
      .value("synced_dispatch", ep::Verb::synced_dispatch)
      .value("cached_dispatch", ep::Verb::cached_dispatch)
      .value("combine", ep::Verb::combine)
      .value("low_latency_dispatch", ep::Verb::low_latency_dispatch)
      .value("low_latency_combine", ep::Verb::low_latency_combine)
      .value("logfmt_combine", ep::Verb::logfmt_combine)
      .value("engram_fetch", ep::Verb::engram_fetch);
  nb::class_<Shape> shape{module, "Shape"};
  shape.def("__init__", [](Shape* self, ep::Verb verb, int experts, int topk, int max_rows, int max_tokens,
                           int alignment, bool expanded, bool legacy) {
    new (self) Shape{};
    self->verb = verb;
    self->experts = experts;
    self->topk = topk;
    self->max_rows = max_rows;
    self->max_tokens = max_tokens;
    self->alignment = alignment;
    self->expanded = expanded ? 1 : 0;
    self->legacy = legacy ? 1 : 0;
  });
  shape.def_rw("row_bytes", &Shape::row_bytes).def_ro("separate", &Shape::separate);
}

void bind_call(nb::module_& module) {
  nb::class_<Call> call{module, "Call"};
#define PAGEWELL_FIELD(name) call.def_rw(#name, &Call::name)
  PAGEWELL_FIELD(shape), PAGEWELL_FIELD(tokens), PAGEWELL_FIELD(zero_padding), PAGEWELL_FIELD(rank_groups);
  PAGEWELL_FIELD(keeps_ids);
#undef PAGEWELL_FIELD
#define PAGEWELL_TENSOR(name) tensor(call, #name, &Call::name)
  PAGEWELL_TENSOR(x), PAGEWELL_TENSOR(terms), PAGEWELL_TENSOR(starts), PAGEWELL_TENSOR(kept_ids);
  PAGEWELL_TENSOR(out), PAGEWELL_TENSOR(out_weights), PAGEWELL_TENSOR(statistics), PAGEWELL_TENSOR(waited);
  PAGEWELL_TENSOR(metadata), PAGEWELL_TENSOR(rank_sums), PAGEWELL_TENSOR(expert_sums), PAGEWELL_TENSOR(expert_counts);
#undef PAGEWELL_TENSOR

  nb::class_<Queue>(module, "Queue")
      .def("__init__", [](Queue* self, std::uintptr_t stream, int sms, std::uintptr_t epilogue) {
        new (self) Queue{Stream{stream}, sms, Event{epilogue}};
      });
}

using Owner = std::shared_ptr<const void>;

/// The last owner of a window waits for the device. PyTorch frees a storage with or without the GIL.
void release(void* owner) noexcept {
  std::optional<nb::gil_scoped_release> unlocked;
  if (PyGILState_Check() != 0 && nb::is_alive()) unlocked.emplace();
  delete static_cast<Owner*>(owner);
}

/// One row of bytes, which keeps the window alive.
Tensor view(const Exchange& exchange, Range range) {
  const Device device = exchange.window()->device();
  const nb::capsule keeper{new Owner{exchange.window()}, release};
  const int kind = device.kind == DeviceKind::host ? nb::device::cpu::value : nb::device::cuda::value;
  return {to_pointer(range.start), {1, raw(range.size)}, keeper, {}, nb::dtype<std::uint8_t>(), kind, device.index};
}

/// `filler` is the address of the function in frontend/torch/storage_layer.cpp. With no room, the storage stays empty.
void lend(Exchange& exchange, std::uintptr_t filler, std::uintptr_t storage, std::uint64_t size, std::uintptr_t stream,
          std::uint64_t spare, const std::string& pool) {
  using Filler = void (*)(void*, void*, std::size_t, void*, void (*)(void*));
  if (const auto piece = exchange.lend(Bytes{size}, Stream{stream}, Bytes{spare}, pool)) {
    reinterpret_cast<Filler>(to_pointer(Address{filler}))(to_pointer(Address{storage}), to_pointer(piece->start), size,
                                                          new Owner{piece}, release);
  }
}

void open_exchange(Exchange* self, const std::string& kind, int index, int peer, int peers, int node, int nodes,
                   std::uint64_t staging, std::uint64_t spare, std::uint64_t lendable, bool anywhere, bool masks_late,
                   double timeout, double host_timeout, const Toolchain& toolchain, ep::Purpose purpose) {
  const auto span = [](double seconds) { return duration_cast<std::chrono::nanoseconds>(Seconds{seconds}); };
  new (self) Exchange{expert_host(),
                      {device_named(kind, index), peer, peers, node, nodes, Bytes{staging}, Bytes{spare},
                       Bytes{lendable}, anywhere, masks_late, span(timeout), span(host_timeout), toolchain, purpose}};
}

void connect(Exchange& exchange, const std::vector<nb::bytes>& tokens) {
  std::vector<std::string> copies;
  copies.reserve(tokens.size());
  for (const nb::bytes& token : tokens) copies.emplace_back(token.c_str(), token.size());
  const nb::gil_scoped_release unlocked;
  exchange.connect(copies);
}

void bind_exchange(nb::module_& module) {
  nb::enum_<ep::Purpose>(module, "Purpose")
      .value("experts", ep::Purpose::experts)
      .value("pipeline", ep::Purpose::pipeline)
      .value("all_gather", ep::Purpose::all_gather);
  nb::class_<Exchange>(module, "Exchange")
      .def("__init__", open_exchange, "kind"_a, "index"_a, "peer"_a, "peers"_a, "node"_a, "nodes"_a, "staging"_a,
           "spare"_a, "lendable"_a, "anywhere"_a, "masks_late"_a, "timeout"_a, "host_timeout"_a, "toolchain"_a,
           "purpose"_a, Unlocked{})
      .def_prop_ro("tag", [](const Exchange& self) { return self.window()->tag(); })
      .def_prop_ro("failed", &Exchange::failed)
      .def_prop_ro("last_ticket", &Exchange::last_ticket)
      .def_prop_ro("concluded", &Exchange::concluded)
      .def("check", &Exchange::check)
      .def("memory", [](const Exchange& self) { return view(self, self.memory()); })
      .def("masks", [](const Exchange& self) { return view(self, self.masks()); })
      .def("lend", lend, Unlocked{})
      .def(
          "follow", [](Exchange& self, std::uintptr_t stream) { self.follow(Stream{stream}); }, Unlocked{})
      .def("token",
           [](const Exchange& self) {
             std::string token;
             {
               const nb::gil_scoped_release unlocked;
               token = self.token();
             }
             return nb::bytes{token.data(), token.size()};
           })
      .def("connect", connect)
      .def(
          "connect_in_process", [](Exchange& self, const std::vector<const Exchange*>& all) { self.connect(all); },
          Unlocked{})
      .def("disconnect", &Exchange::disconnect, Unlocked{})
      .def("close", &Exchange::close, Unlocked{})
      .def("pause", &Exchange::pause, Unlocked{})
      .def(
          "resume", [](Exchange& self) { self.window()->resume(); }, Unlocked{})
      .def("dispatch", &Exchange::dispatch, Unlocked{})
      .def("combine", &Exchange::combine, Unlocked{})
      .def("start_combine", &Exchange::start_combine, Unlocked{})
      .def("finish_combine", &Exchange::finish_combine, Unlocked{})
      .def("start", &Exchange::start, Unlocked{})
      .def("finish", &Exchange::finish, Unlocked{})
      .def("low_latency", &Exchange::low_latency, Unlocked{})
      .def(
          "barrier", [](Exchange& self, const Queue& queue) { self.barrier(queue); }, Unlocked{})
      .def(
          "total",
          [](Exchange& self, const Call& call, const Queue& queue) { self.run_alone(ep::Step::total, call, queue); },
          Unlocked{});
}

const Part ep_part{[](nb::module_& core) {
  nb::module_ module = core.def_submodule("ep");
  module.attr("MOST_TOPK") = ep::most_topk;
  nb::class_<Toolchain>(module, "Toolchain").def(nb::init<std::string, std::filesystem::path, std::filesystem::path>());
  module.def(
      "compile",
      [](const Toolchain& toolchain, int topk, int row_bytes, bool masks_late, int architecture) {
        return compile(toolchain, ep::program_for(topk, row_bytes, masks_late), architecture).size();
      },
      Unlocked{});
  module.def(
      "compile_logfmt",
      [](const Toolchain& toolchain, int topk, int row_bytes, bool masks_late, int architecture) {
        return compile(toolchain, ep::logfmt_program_for(topk, row_bytes, masks_late), architecture).size();
      },
      Unlocked{});
  module.def(
      "compile_extras",
      [](const Toolchain& toolchain, int architecture) {
        return compile(toolchain, ep::extras_program(), architecture).size();
      },
      Unlocked{});
  module.def("capture_id", [](std::uintptr_t stream) {
    const auto capture = capture_on(Stream{stream});
    return capture ? capture->id() : 0;
  });
  bind_shape(module);
  bind_call(module);
  bind_exchange(module);
  transfer::bind_routing(module);
  transfer::bind_dispatch(module);
  transfer::bind_combine(module);
}};

}  // namespace
}  // namespace pagewell::bindings
