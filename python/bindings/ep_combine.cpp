// pagewell._core.ep.Combine. See ep_transfer.h.
#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <utility>

#include "ep_transfer.h"

namespace pagewell::bindings::transfer {
namespace {

using namespace nb::literals;
using ep::Offset;
using ep::Verb;

class Combine : public ep::Call {
 public:
  Combine(nb::handle routing, nb::handle given, nb::handle topk_weights, nb::handle bias, bool expanded,
          bool per_choice, bool separate)
      : Combine{routing, Verb::combine, expanded, per_choice, separate} {
    const nb::handle device = routing_->endpoint.device;
    const Dtypes& types = dtypes();
    const Offset count = routing_->rows_of(*this);
    x_ = Tensor::rows(given, {"x", device, {types.bfloat16}, {count, any_size}});
    const auto checked_bias = [&](nb::handle value) {
      return Tensor::optional(value, {"bias", device, {types.bfloat16}, {routing_->tokens, x_.last_size()}});
    };
    if (!is_tuple_or_list(bias)) {
      biases_[0] = checked_bias(bias);
    } else if (nb::len(bias) == 2) {
      biases_ = {checked_bias(nb::object{bias[0]}), checked_bias(nb::object{bias[1]})};
    } else {
      reject("bias is one tensor, or a pair.");
    }
    const std::array<Offset, 2> sizes{count, shape.topk};
    weights_ = Tensor::optional(topk_weights,
                                {"topk_weights", device, {types.float32}, Sizes(sizes.data(), expanded ? 1 : 2)});
    shape.weighted = weights_ ? 1 : 0;
  }

  /// A low-latency one, whose weights multiply the rows. `into` may be None.
  Combine(nb::handle routing, Verb verb, nb::handle given, nb::handle topk_idx, nb::handle topk_weights,
          nb::handle into)
      : Combine{routing, verb, true, true, true} {
    const nb::handle device = routing_->endpoint.device;
    const Dtypes& types = dtypes();
    const Offset own = routing_->tokens, local = ep::local_experts(routing_->dispatch);
    x_ = Tensor::rows(given, {"x", device, {types.bfloat16}, {local, rows, any_size}});
    ids_ = {topk_idx, {"topk_idx", device, {types.int64, types.int32}, {own, shape.topk}}};
    weights_ = {topk_weights, {"topk_weights", device, {types.float32}, {own, shape.topk}}};
    into_ = Tensor::optional(into, {"out", device, {types.bfloat16}, {own, x_.last_size()}});
    if (reinterpret_cast<std::uintptr_t>(data_of(into)) % 16 != 0) reject("out must start on a multiple of 16 bytes.");
  }

  [[nodiscard]] nb::object routing() const { return routing_object_; }

  [[nodiscard]] auto tensors() const {
    return std::array{&x_, &weights_, &ids_, &into_, &biases_.front(), &biases_.back()};
  }

  /// Takes the inputs but for the biases. Returns the sums and their weights, to be filled.
  nb::tuple load(nb::handle context) {
    Work work{context};
    const Offset own = routing_->tokens;
    const nb::object sums = into_ ? nb::borrow(into_.object()) : x_.new_empty({own, x_.last_size()});
    const nb::object sum_weights = shape.weighted != 0 ? weights_.new_empty({own, shape.topk}) : nb::none();
    shape.row_bytes = 2 * static_cast<int>(x_.last_size());
    work.keep(*routing_);
    x = work.use_aligned(x_.object());
    weights = work.use<int>(weights_.object());
    ids = work.use<void>(ids_.object());
    if (ids_) id_bytes = ids_.item_bytes();
    out = work.use<char>(sums);
    out_weights = work.use<int>(sum_weights);
    return nb::make_tuple(sums, sum_weights);
  }

  /// Across nodes, after `load`: leaves the last sum, and what only that reads, to the call that it returns.
  Call split_total() {
    Call total = ep::along_routes(routing_->dispatch, shape.verb, false);
    std::swap(total.out, out);
    if (ids_) {
      std::swap(total.ids, ids);
      std::swap(total.id_bytes, id_bytes);
      std::swap(total.weights, weights);
    }
    return total;
  }

  /// `last` is the call that makes the last sum.
  void give_biases(Call& last, nb::handle context) const {
    Work work{context};
    last.first_bias = work.use_aligned(biases_[0].object());
    last.second_bias = work.use_aligned(biases_[1].object());
  }

 private:
  Combine(nb::handle routing, Verb verb, bool expanded, bool per_choice, bool separate)
      : Call{ep::along_routes(nb::cast<const Routing&>(routing).dispatch, verb, expanded)},
        routing_object_{nb::borrow(routing)},
        routing_{&nb::cast<const Routing&>(routing)} {
    shape.per_choice = per_choice ? 1 : 0;
    shape.separate = separate && routing_->endpoint.nodes > 1 ? 1 : 0;
  }

  nb::object routing_object_;
  const Routing* routing_;
  Tensor x_, weights_, ids_, into_;
  std::array<Tensor, 2> biases_;
};

}  // namespace

void bind_combine(nb::module_& module) {
  using nb::handle;
  nb::class_<Combine, ep::Call>(module, "Combine", collectable<Combine>())
      .def(nb::init<handle, handle, handle, handle, bool, bool, bool>(), "routing"_a, "x"_a.none(), "weights"_a.none(),
           "bias"_a.none(), "expanded"_a, "per_choice"_a, "separate"_a)
      .def(nb::init<handle, Verb, handle, handle, handle, handle>(), "routing"_a, "verb"_a, "x"_a.none(),
           "ids"_a.none(), "weights"_a.none(), "out"_a.none())
      .def_prop_ro("routing", &Combine::routing)
      .def("load", &Combine::load)
      .def("split_total", &Combine::split_total)
      .def("give_biases", &Combine::give_biases);
}

}  // namespace pagewell::bindings::transfer
