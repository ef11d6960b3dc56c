// What a dispatch and a combine share. Each is a `Call` that fills itself from its caller's tensors.
//
// Making one checks the arguments and touches nothing else. Its methods then run inside the call's `Work`, where new
// tensors belong to the right stream.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>

#include "ep_routing.h"
#include "ep_tensor.h"

namespace pagewell::bindings::transfer {

/// A view of _streams.py's `Work`.
class Work {
 public:
  explicit Work(nb::handle work) : work_{work}, tensors_{tensors_of(work)} {}

  [[nodiscard]] ep::Queue queue() const {
    static const nb::handle name = interned("queue");
    return nb::cast<ep::Queue>(nb::getattr(work_, name));
  }

  void keep(nb::handle tensor) {
    if (tensor.is_valid() && !tensor.is_none()) tensors_.append(tensor);
  }

  void keep(const Routing& routing) {
    for (const nb::object& tables : routing.memory) keep(tables);
    if (routing.crossing.is_none()) return;
    for (const char* const name : {"ids", "tables"}) keep(nb::getattr(routing.crossing, name));
  }

  /// Keeps the tensor, and gives its address. Null for None.
  template <class Element>
  Element* use(nb::handle tensor) {
    keep(tensor);
    return static_cast<Element*>(data_of(tensor));
  }

  /// The kernels load 16 bytes at a time, and a view may start anywhere.
  const char* use_aligned(nb::handle tensor) {
    const char* const data = use<char>(tensor);
    if (reinterpret_cast<std::uintptr_t>(data) % 16 == 0) return data;
    return use<char>(tensor.attr("detach")().attr("clone")());
  }

 private:
  static nb::list tensors_of(nb::handle work) {
    static const nb::handle name = interned("tensors");
    return nb::cast<nb::list>(nb::getattr(work, name));
  }

  nb::handle work_;
  nb::list tensors_;
};

/// Shows Python's collector the caller's tensors that a `Held` keeps, which `Held::tensors` lists. A call that is half
/// done belongs to its buffer, and a tensor's autograd graph may hold that buffer.
template <class Held>
nb::type_slots collectable() {
  constexpr traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const Tensor* const tensor : nb::inst_ptr<Held>(self)->tensors()) {
      if (*tensor) Py_VISIT(tensor->object().ptr());
    }
    return 0;
  };
  static const std::array<PyType_Slot, 2> slots{{{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {}}};
  return nb::type_slots{slots.data()};
}

/// Both come after `Call` is bound.
void bind_dispatch(nb::module_& module);
void bind_combine(nb::module_& module);

}  // namespace pagewell::bindings::transfer
