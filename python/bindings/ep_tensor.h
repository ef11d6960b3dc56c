// PyTorch's tensors, for pagewell._core.ep. The module is not linked to PyTorch, so all of this goes through Python.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <span>
#include <string>

#include "base/error.h"
#include "ep/steps/call.h"
#include "parts.h"

namespace pagewell::bindings::transfer {

/// An attribute's name is looked up fastest if it is interned.
inline nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

/// DeepEP's callers expect an AssertionError for a wrong argument.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  PyErr_SetString(PyExc_AssertionError, concat(parts...).c_str());
  throw nb::python_error{};
}

inline std::string printed(nb::handle value) { return nb::str(value).c_str(); }

/// What `operator.index` gives, or the nearest number that fits.
ep::Offset integer(nb::handle value);
bool truth(nb::handle value);
inline bool is_tuple_or_list(nb::handle value) { return PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()); }

struct Dtypes {
  nb::handle bfloat16, float8, float32, int32, int64;
};

/// The first call imports PyTorch.
const Dtypes& dtypes();

inline constexpr ep::Offset any_size = -1;

/// A span that a braced list can make. It lasts to the end of that expression.
template <class Item>
struct Items : std::span<const Item> {
  using std::span<const Item>::span;
  Items(std::initializer_list<Item> items) : std::span<const Item>{items.begin(), items.size()} {}
};

using Sizes = Items<ep::Offset>;

/// What an argument must be. No dtypes means any.
struct Wanted {
  const char* name;
  nb::handle device;
  Items<nb::handle> dtypes;
  Sizes sizes;
  bool strided = false;
};

/// A tensor whose dtype and sizes have been read, or none.
class Tensor {
 public:
  Tensor() = default;
  /// The kernels trust these checks.
  Tensor(nb::handle value, const Wanted& wanted);
  /// For one that needs no checks. It may be None.
  explicit Tensor(nb::handle value);

  static Tensor optional(nb::handle value, const Wanted& wanted) {
    return value.is_none() ? Tensor{} : Tensor{value, wanted};
  }
  /// For tensors whose last dimension is the hidden one.
  static Tensor rows(nb::handle value, const Wanted& wanted);

  explicit operator bool() const { return object_.is_valid(); }
  /// None if there is no tensor.
  [[nodiscard]] nb::handle object() const { return object_.is_valid() ? nb::handle{object_} : nb::handle{Py_None}; }
  [[nodiscard]] nb::handle dtype() const { return dtype_; }
  [[nodiscard]] ep::Offset first_size() const { return first_size_; }
  [[nodiscard]] ep::Offset last_size() const { return last_size_; }
  [[nodiscard]] int item_bytes() const;

  [[nodiscard]] nb::object new_empty(Sizes sizes) const;
  /// The same, but never of this one's subclass.
  [[nodiscard]] nb::object new_plain(Sizes sizes) const;

 private:
  void read_sizes(const nb::tuple& shape);

  nb::object object_;
  nb::object dtype_;
  ep::Offset first_size_ = 0, last_size_ = 0;
  mutable int item_bytes_ = 0;  // Zero until it is read.
};

nb::object empty(Sizes sizes, nb::handle dtype, nb::handle device);

/// Null for None.
void* data_of(nb::handle tensor);

}  // namespace pagewell::bindings::transfer
