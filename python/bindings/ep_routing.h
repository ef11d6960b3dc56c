// Where one dispatch's rows went: all that a handle needs to send them again, or back.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <vector>

#include "ep/exchange.h"
#include "ep/handle.h"
#include "ep_tensor.h"

namespace pagewell::bindings::transfer {

constexpr ep::Offset up(ep::Offset size, ep::Offset unit) { return (size + unit - 1) / unit * unit; }

/// One rank of a group. A handle serves all buffers whose endpoints have equal `kind`s.
struct Endpoint {
  nb::object kind, device;
  int rank = 0, peers = 1, nodes = 1;
  bool legacy = false;
  Tensor ints;  // An empty int32 one, from which tables are made.
};

/// A dispatch's sizes, as its caller gave them.
struct Limits {
  nb::handle experts;
  nb::handle max_tokens;  // Zero for a legacy dispatch that is synced.
  nb::handle alignment;
};

struct Routing {
  Routing(Endpoint where, ep::Verb verb, const Tensor& ids, const Limits& limits, bool expanded);

  /// Gives `call` its tables, and makes it the dispatch.
  void allocate(ep::Call& call, ep::Tables which);
  /// Takes the sizes that a synced dispatch waited for, and gives them to `call`.
  void learn(ep::Call& call, const ep::Counts& learnt);

  [[nodiscard]] ep::Offset rows_of(const ep::Call& call) const {
    return call.shape.expanded != 0 ? expanded_rows : dispatch.rows;
  }

  Endpoint endpoint;
  ep::Call dispatch{};
  int tokens = 0;  // The rank's own. Across nodes, those of `dispatch` are a lane's.
  ep::Offset expanded_rows = 0;
  std::vector<ep::Offset> counts;  // For each local expert, aligned, if synced.
  nb::object id_dtype;
  std::array<nb::object, 2> memory;  // It holds the tables. Only a synced dispatch has the second.
  nb::object crossing = nb::none();  // See _rail.py.
};

void bind_routing(nb::module_& module);

}  // namespace pagewell::bindings::transfer
