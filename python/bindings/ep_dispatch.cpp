// pagewell._core.ep.Dispatch. See ep_transfer.h.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ep_transfer.h"

namespace pagewell::bindings::transfer {
namespace {

using namespace nb::literals;
using ep::Exchange;
using ep::Offset;
using ep::Verb;

nb::object new_scales(const Tensor& like, Offset rows, Offset columns, bool column_major) {
  if (!column_major) return like.new_empty({rows, columns});
  const Offset pitch = up(rows, 4);  // Its readers may load whole groups of four rows.
  return like.new_empty({pitch * columns}).attr("as_strided")(nb::make_tuple(rows, columns), nb::make_tuple(1, pitch));
}

/// What travels with each row.
struct Cargo {
  /// `rows` is a tensor, or a pair of it and its scales.
  void take_rows(nb::handle device, nb::handle rows, Offset tokens) {
    const bool paired = is_tuple_or_list(rows) && nb::len(rows) == 2;
    x = Tensor::rows(paired ? nb::object{rows[0]} : rows, {"x", device, {}, {tokens, any_size}});
    if (!paired) return;
    const Dtypes& types = dtypes();
    scales = Tensor::optional(nb::object{rows[1]},
                              {"x's scales", device, {types.float32, types.int32}, {x.first_size(), any_size}, true});
    if (!std::in_range<int>(scales.last_size())) reject("x's scales have ", scales.last_size(), " columns. Use fewer.");
  }

  void take_weights(nb::handle device, nb::handle value, Offset topk) {
    weights = Tensor::optional(value, {"topk_weights", device, {dtypes().float32}, {x.first_size(), topk}});
  }

  Tensor x, scales, weights, ids;
};

nb::object rows_of(const nb::object& x, const nb::object& scales) {
  return scales.is_none() ? x : nb::make_tuple(x, scales);
}

class Dispatch : public ep::Call {
 public:
  /// One that finds its routes.
  Dispatch(const Endpoint& endpoint, Verb verb, nb::handle given, nb::handle topk_idx, nb::handle topk_weights,
           nb::handle experts, nb::handle max_tokens, nb::handle alignment, nb::handle expanded)
      : Call{} {
    const nb::handle device = endpoint.device;
    const Dtypes& types = dtypes();
    if (verb == Verb::low_latency_dispatch) {
      cargo_.x = Tensor::rows(given, {"x", device, {types.bfloat16}, {any_size, any_size}});
    } else {
      cargo_.take_rows(device, given, any_size);
    }
    cargo_.ids = {topk_idx, {"topk_idx", device, {types.int64, types.int32}, {cargo_.x.first_size(), any_size}}};
    cargo_.take_weights(device, topk_weights, cargo_.ids.last_size());
    follow(nb::cast(Routing{endpoint, verb, cargo_.ids, {experts, max_tokens, alignment}, truth(expanded)}));
    static_cast<Call&>(*this) = routing_->dispatch;
  }

  /// One that follows a handle's.
  Dispatch(nb::handle routing, nb::handle given, nb::handle topk_idx, nb::handle topk_weights, nb::handle expanded)
      : Call{} {
    follow(nb::borrow(routing));
    const nb::handle device = routing_->endpoint.device;
    cargo_.take_rows(device, given, routing_->tokens);
    if (!topk_idx.is_none()) reject("a dispatch with a handle follows the handle's routing. Leave topk_idx out.");
    cargo_.take_weights(device, topk_weights, routing_->dispatch.shape.topk);
    static_cast<Call&>(*this) = ep::along_routes(routing_->dispatch, Verb::cached_dispatch, truth(expanded));
  }

  [[nodiscard]] nb::object routing() const { return routing_object_; }

  [[nodiscard]] auto tensors() const { return std::array{&cargo_.x, &cargo_.scales, &cargo_.weights, &cargo_.ids}; }

  [[nodiscard]] nb::tuple cargo() const {
    return nb::make_tuple(cargo_.x.object(), cargo_.scales.object(), cargo_.weights.object(), cargo_.ids.object());
  }

  /// Replaces the rows with FP8 ones and their scales. It comes before `measure` and `load`.
  void quantise(Exchange& exchange, nb::handle context, bool rounded, bool packed) {
    Work work{context};
    const nb::handle device = routing_->endpoint.device;
    const int hidden = static_cast<int>(cargo_.x.last_size());
    Call call = ep::along_routes(*this, shape.verb, true);
    call.shape.row_bytes = hidden;
    call.shape.scales = ep::covering(hidden, ep::scale_channels * (packed ? 4 : 1));
    call.round_scales = rounded ? 1 : 0;
    call.pack_scales = packed ? 1 : 0;
    call.x = work.use_aligned(cargo_.x.object());
    cargo_.x = Tensor{empty({tokens, hidden}, dtypes().float8, device)};
    cargo_.scales = Tensor{empty({tokens, call.shape.scales}, packed ? dtypes().int32 : dtypes().float32, device)};
    call.out = work.use<char>(cargo_.x.object());
    call.out_scales = work.use<int>(cargo_.scales.object());
    const ep::Queue queue = work.queue();
    const nb::gil_scoped_release unlocked;
    exchange.run_alone(ep::Step::quantise, call, queue);
  }

  /// Completes the shape, which nodes compare before anything crosses.
  void measure() {
    shape.row_bytes = static_cast<int>(cargo_.x.last_size()) * cargo_.x.item_bytes();
    shape.scales = static_cast<int>(cargo_.scales.last_size());
    shape.weighted = cargo_.weights ? 1 : 0;
  }

  /// Takes the inputs, and gives a new routing its tables. A synced dispatch sends its counts. Across nodes the inputs
  /// are `lanes`: what `cargo` has become, and the tokens' origins.
  void load(Exchange& exchange, nb::handle context, nb::handle lanes) {
    Work work{context};
    measure();
    if (lanes.is_none()) {
      read(work, cargo_.x.object(), cargo_.scales.object(), cargo_.weights.object(), cargo_.ids.object());
    } else {
      const auto parts = nb::cast<nb::tuple>(lanes);
      read(work, parts[0], parts[1], parts[2], parts[3]);
      origins = work.use<int>(parts[4]);
    }
    const bool synced = shape.verb == Verb::synced_dispatch;
    if (cargo_.ids) routing_->allocate(*this, synced ? ep::Tables::of_counts : ep::Tables::all);
    work.keep(*routing_);
    if (!synced) return;
    const ep::Queue queue = work.queue();
    const nb::gil_scoped_release unlocked;
    exchange.tell_counts(*this, queue);
  }

  /// Returns `recv_x`, the ids and the weights, to be filled. A synced dispatch waits here for its counts. `lender` is
  /// None, or _direct.py's `empty`.
  nb::tuple make_outputs(nb::handle exchange, nb::handle context, nb::handle lender, bool with_ids,
                         nb::handle column_major) {
    Work work{context};
    if (shape.verb == Verb::synced_dispatch) await_counts(nb::cast<Exchange&>(exchange), work);
    const Offset count = routing_->rows_of(*this), hidden = cargo_.x.last_size();
    // A call that could be captured may be the warm-up for that, and its output would not cool in time.
    const bool modest = routing_->counts.empty();
    const nb::object got = lender.is_none()
                               ? cargo_.x.new_plain({count, hidden})
                               : lender(exchange, routing_->endpoint.device, count, hidden, cargo_.x.dtype(), modest);
    nb::object got_scales = nb::none(), got_weights = nb::none(), got_ids = nb::none();
    if (cargo_.scales) {
      const bool by_column = truth(column_major);
      got_scales = new_scales(cargo_.scales, count, shape.scales, by_column);
      scale_block = by_column ? std::max<Offset>(up(count, 4), 1) : 1;
    }
    if (cargo_.weights) {
      got_weights =
          shape.expanded != 0 ? cargo_.weights.new_empty({count}) : cargo_.weights.new_empty({count, shape.topk});
    }
    if (with_ids) {
      got_ids = cargo_.ids ? cargo_.ids.new_plain({count, shape.topk})
                           : empty({count, shape.topk}, routing_->id_dtype, routing_->endpoint.device);
    }
    out = work.use<char>(got);
    out_scales = work.use<int>(got_scales);
    out_weights = work.use<int>(got_weights);
    out_ids = work.use<void>(got_ids);
    return nb::make_tuple(rows_of(got, got_scales), got_ids, got_weights);
  }

  /// Returns `recv_x` with a block of rows for each expert, the counts, the sources and the ranges, to be filled.
  nb::tuple make_low_latency_outputs(nb::handle context) {
    Work work{context};
    const Endpoint& endpoint = routing_->endpoint;
    const Offset local = ep::local_experts(*this);
    const nb::object got = cargo_.x.new_empty({local, rows, cargo_.x.last_size()});
    nb::object got_scales = nb::none();
    if (cargo_.scales) {
      got_scales = cargo_.scales.object().attr("new_empty_strided")(
          nb::make_tuple(local, rows, shape.scales), nb::make_tuple(Offset{rows} * shape.scales, 1, rows));
    }
    const nb::object got_counts = endpoint.ints.new_empty({local}),
                     got_sources = endpoint.ints.new_empty({local, rows});
    const nb::object got_ranges = empty({local, ep::sources_of(*this)}, dtypes().int64, endpoint.device);
    scale_block = rows;
    out = work.use<char>(got);
    out_scales = work.use<int>(got_scales);
    expert_counts = work.use<int>(got_counts);
    sources = work.use<int>(got_sources);
    ranges = work.use<Offset>(got_ranges);
    return nb::make_tuple(rows_of(got, got_scales), got_counts, got_sources, got_ranges);
  }

 private:
  void follow(nb::object routing) {
    routing_ = &nb::cast<Routing&>(routing);
    routing_object_ = std::move(routing);
  }

  void read(Work& work, nb::handle its_x, nb::handle its_scales, nb::handle its_weights, nb::handle its_ids) {
    x = work.use_aligned(its_x);
    scales = work.use<int>(its_scales);
    weights = work.use<int>(its_weights);
    ids = work.use<void>(its_ids);
    if (its_scales.is_none()) return;
    const auto strides = nb::cast<nb::tuple>(its_scales.attr("stride")());
    scale_row_stride = integer(strides[0]);
    scale_column_stride = integer(strides[1]);
  }

  void await_counts(Exchange& exchange, Work& work) {
    const ep::Queue queue = work.queue();
    {
      const nb::gil_scoped_release unlocked;
      routing_->learn(*this, exchange.learn_counts(*this, queue));
    }
    routing_->allocate(*this, ep::Tables::of_rows);
    work.keep(*routing_);
  }

  Cargo cargo_;
  nb::object routing_object_;
  Routing* routing_ = nullptr;
};

}  // namespace

void bind_dispatch(nb::module_& module) {
  using nb::handle;
  module.def(
      "new_scales",
      [](handle like, Offset rows, Offset columns, handle column_major) {
        return new_scales(Tensor{like}, rows, columns, truth(column_major));
      },
      "like"_a, "rows"_a, "columns"_a, "column_major"_a.none());
  nb::class_<Dispatch, ep::Call>(module, "Dispatch", collectable<Dispatch>())
      .def(nb::init<const Endpoint&, Verb, handle, handle, handle, handle, handle, handle, handle>(), "endpoint"_a,
           "verb"_a, "x"_a.none(), "ids"_a.none(), "weights"_a.none(), "experts"_a.none(), "max_tokens"_a.none(),
           "alignment"_a.none(), "expanded"_a.none())
      .def(nb::init<handle, handle, handle, handle, handle>(), "routing"_a, "x"_a.none(), "ids"_a.none(),
           "weights"_a.none(), "expanded"_a.none())
      .def_prop_ro("routing", &Dispatch::routing)
      .def_prop_ro("cargo", &Dispatch::cargo)
      .def("quantise", &Dispatch::quantise)
      .def("measure", &Dispatch::measure)
      .def("load", &Dispatch::load, "exchange"_a, "work"_a, "lanes"_a.none())
      .def("make_outputs", &Dispatch::make_outputs, "exchange"_a, "work"_a, "lender"_a.none(), "with_ids"_a,
           "column_major"_a.none())
      .def("make_low_latency_outputs", &Dispatch::make_low_latency_outputs);
}

}  // namespace pagewell::bindings::transfer
