#include "ep_routing.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

namespace pagewell::bindings::transfer {
namespace {

using namespace nb::literals;
using ep::Offset;
using ep::Verb;

constexpr Offset most_rows = 1 << 30;
constexpr Offset most_alignment = 1 << 16;

ep::Shape checked_shape(const Endpoint& endpoint, Verb verb, const Tensor& ids, const Limits& limits) {
  if (limits.experts.is_none()) reject("a dispatch needs num_experts, or a handle.");
  const Offset ranks = Offset{endpoint.peers} * endpoint.nodes, tokens = ids.first_size(), topk = ids.last_size();
  const Offset experts = integer(limits.experts), max_tokens = integer(limits.max_tokens);
  const Offset alignment = limits.alignment.is_none() ? 1 : integer(limits.alignment);
  if (max_tokens < (endpoint.legacy ? 0 : 1)) {
    reject("num_max_tokens_per_rank must be positive. Give it to the buffer or to the call.");
  }
  if (experts <= 0 || experts > ep::most_experts || experts % ranks != 0) {
    reject("num_experts is ", printed(limits.experts), ". Use a multiple of the ", ranks, " ranks, up to ",
           ep::most_experts, ".");
  }
  if (topk <= 0 || topk > ep::most_topk) reject("topk_idx has ", topk, " columns. Use 1 to ", ep::most_topk, ".");
  if (alignment <= 0 || alignment > most_alignment) {
    reject("expert_alignment is ", printed(limits.alignment), ". Use 1 to ", most_alignment, ".");
  }
  if (max_tokens != 0 && tokens > max_tokens) {
    reject("rank ", endpoint.rank, " has ", tokens, " tokens, and ",
           endpoint.legacy ? "num_worst_tokens" : "the most tokens a rank", " is ", max_tokens,
           ". Raise that on every rank, or send fewer.");
  }
  if (std::max(max_tokens, tokens) > most_rows / (ranks * topk)) reject("ranks * tokens * top-k is over 2^30.");

  ep::Shape shape{};
  shape.verb = verb;
  shape.experts = static_cast<int>(experts);
  shape.topk = static_cast<int>(topk);
  shape.max_tokens = static_cast<int>(max_tokens);
  if (verb != Verb::synced_dispatch) shape.max_rows = static_cast<int>(max_tokens * (endpoint.legacy ? 1 : ranks));
  shape.alignment = static_cast<int>(alignment);
  shape.legacy = endpoint.legacy ? 1 : 0;
  return shape;
}

nb::object checked_routing(const Endpoint& endpoint, nb::handle value) {
  if (nb::isinstance<Routing>(value)) {
    const nb::object& kind = nb::cast<const Routing&>(value).endpoint.kind;
    if (kind.is(endpoint.kind) || kind.equal(endpoint.kind)) return nb::borrow(value);
  }
  reject("the handle is not from a buffer of this class and group. Pass the dispatch's own.");
}

}  // namespace

Routing::Routing(Endpoint where, Verb verb, const Tensor& ids, const Limits& limits, bool expanded)
    : endpoint{std::move(where)}, id_dtype{nb::borrow(ids.dtype())} {
  ep::Shape& shape = dispatch.shape;
  shape = checked_shape(endpoint, verb, ids, limits);
  shape.expanded = expanded ? 1 : 0;
  dispatch.tokens = tokens = static_cast<int>(ids.first_size());
  dispatch.rows = shape.max_rows;
  dispatch.id_bytes = ids.item_bytes();
  dispatch.peers = endpoint.peers;
  dispatch.nodes = endpoint.nodes;
  ep::divide_experts(dispatch);
  const Offset local = ep::local_experts(dispatch);
  const Offset most_filled = shape.max_rows * std::min<Offset>(shape.topk, local);
  expanded_rows = up(most_filled + (shape.alignment - 1) * local, shape.alignment);
}

void Routing::allocate(ep::Call& call, ep::Tables which) {
  nb::object& tables = memory[which == ep::Tables::of_rows ? 1 : 0];
  tables = endpoint.ints.new_empty({ep::place_tables(call, which, nullptr)});
  ep::place_tables(call, which, static_cast<int*>(data_of(tables)));
  dispatch = call;
}

void Routing::learn(ep::Call& call, const ep::Counts& learnt) {
  if (call.shape.max_tokens == 0) call.shape.max_tokens = learnt.max_tokens;
  call.rows = learnt.received;
  expanded_rows = 0;
  counts.reserve(learnt.experts.size());
  for (const int count : learnt.experts) expanded_rows += counts.emplace_back(up(count, call.shape.alignment));
}

void bind_routing(nb::module_& module) {
  nb::class_<Endpoint>(module, "Endpoint")
      .def("__init__",
           [](Endpoint* self, nb::object kind, const nb::object& device, int rank, int peers, int nodes, bool legacy) {
             new (self) Endpoint{
                 std::move(kind), device, rank, peers, nodes, legacy, Tensor{empty({0}, dtypes().int32, device)}};
           })
      .def("checked_routing", checked_routing, "value"_a.none());
  nb::class_<Routing> routing{module, "Routing"};
  for (const auto& [name, field] :
       {std::pair{"experts", &ep::Shape::experts}, std::pair{"topk", &ep::Shape::topk},
        std::pair{"max_tokens", &ep::Shape::max_tokens}, std::pair{"alignment", &ep::Shape::alignment}}) {
    routing.def_prop_ro(name, [field](const Routing& self) { return self.dispatch.shape.*field; });
  }
  routing.def_prop_ro("local_experts", [](const Routing& self) { return ep::local_experts(self.dispatch); })
      .def_prop_ro("rows", [](const Routing& self) { return self.dispatch.rows; })
      .def_prop_ro("memory",
                   [](const Routing& self) {
                     const auto& [first, second] = self.memory;
                     return second.is_valid() ? nb::make_tuple(first, second) : nb::make_tuple(first);
                   })
      .def_ro("dispatch", &Routing::dispatch)
      .def_ro("tokens", &Routing::tokens)
      .def_ro("expanded_rows", &Routing::expanded_rows)
      .def_ro("counts", &Routing::counts)
      .def_ro("id_dtype", &Routing::id_dtype)
      .def_rw("crossing", &Routing::crossing);
}

}  // namespace pagewell::bindings::transfer
