#include "ep_tensor.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

namespace pagewell::bindings::transfer {
namespace {

using namespace nb::literals;
using ep::Offset;

constexpr Offset longest_row = 1 << 24;  // Bytes.

/// Its references are never given back.
struct Torch {
  static nb::handle get(const char* name) { return nb::getattr(nb::module_::import_("torch"), name).release(); }

  nb::handle tensor = get("Tensor"), empty = get("empty");
  Dtypes dtypes{get("bfloat16"), get("float8_e4m3fn"), get("float32"), get("int32"), get("int64")};
  nb::handle device = interned("device"), dtype = interned("dtype"), shape = interned("shape");
  nb::handle itemsize = interned("itemsize"), is_contiguous = interned("is_contiguous");
  nb::handle data_ptr = interned("data_ptr"), new_empty = interned("new_empty");
  nb::handle dtype_and_device = nb::make_tuple(dtype, device).release();
};

const Torch& torch() {
  static const Torch* loaded = nullptr;  // An import may release the GIL, so it must not run under a static's guard.
  if (loaded == nullptr) loaded = new Torch;
  return *loaded;
}

nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error{};
  return nb::steal(result);
}

nb::object call_method(nb::handle self, nb::handle name) {
  return owned(PyObject_CallMethodNoArgs(self.ptr(), name.ptr()));
}

/// The sizes of a new tensor, as separate arguments. PyTorch takes twice as long over a tuple of them.
class SizeArguments {
 public:
  explicit SizeArguments(Sizes sizes) {
    for (const Offset size : sizes) {
      numbers_.at(count_) = owned(PyLong_FromLongLong(size));
      slots_.at(count_ + 1) = numbers_.at(count_).ptr();
      ++count_;
    }
  }

  nb::object new_empty(nb::handle like) {
    slots_[0] = like.ptr();
    return owned(PyObject_VectorcallMethod(torch().new_empty.ptr(), slots_.data(), count_ + 1, nullptr));
  }

  nb::object empty(nb::handle dtype, nb::handle device) {
    slots_.at(count_ + 1) = dtype.ptr();
    slots_.at(count_ + 2) = device.ptr();
    return owned(PyObject_Vectorcall(torch().empty.ptr(), &slots_[1], count_, torch().dtype_and_device.ptr()));
  }

 private:
  std::array<nb::object, 3> numbers_;
  std::array<PyObject*, 6> slots_{};
  std::size_t count_ = 0;
};

template <class Items, class Describe>
std::string joined(const Items& items, const char* separator, Describe describe) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + describe(item);
  return text;
}

bool fits(const nb::tuple& shape, Sizes sizes) {
  if (shape.size() != sizes.size()) return false;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (sizes[index] != any_size && sizes[index] != integer(shape[index])) return false;
  }
  return true;
}

using Shape = std::vector<std::optional<Offset>>;

template <Tensor (*check)(nb::handle, const Wanted&)>
nb::object checked(const char* name, nb::handle value, nb::handle device, const std::vector<nb::handle>& dtypes,
                   const Shape& shape) {
  std::vector<Offset> sizes(shape.size());
  std::ranges::transform(shape, sizes.begin(), [](auto size) { return size.value_or(any_size); });
  return nb::borrow(check(value, {name, device, dtypes, sizes}).object());
}

Tensor required(nb::handle value, const Wanted& wanted) { return {value, wanted}; }

const Part ep_tensor_part{[](nb::module_& core) {
  nb::module_ module = core.def_submodule("ep");
  for (const auto& [name, check] :
       {std::pair{"checked_tensor", &checked<required>}, std::pair{"checked_optional", &checked<Tensor::optional>},
        std::pair{"checked_rows", &checked<Tensor::rows>}}) {
    module.def(name, check, "name"_a, "value"_a.none(), "device"_a, "dtypes"_a, "shape"_a);
  }
}};

}  // namespace

Offset integer(nb::handle value) {
  const Offset number = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error{};
  return number;
}

bool truth(nb::handle value) {
  const int result = PyObject_IsTrue(value.ptr());
  if (result < 0) throw nb::python_error{};
  return result != 0;
}

const Dtypes& dtypes() { return torch().dtypes; }

Tensor::Tensor(nb::handle value, const Wanted& wanted) : object_{nb::borrow(value)} {
  const Torch& names = torch();
  if (!nb::isinstance(value, names.tensor)) {
    reject(wanted.name, " must be a tensor, not ", printed(value.type().attr("__name__")), ".");
  }
  if (const nb::object device = nb::getattr(value, names.device); !device.equal(wanted.device)) {
    reject(wanted.name, " is on ", printed(device), ", and the buffer is on ", printed(wanted.device), ".");
  }
  dtype_ = nb::getattr(value, names.dtype);
  const auto is_mine = [this](nb::handle dtype) { return dtype.is(dtype_); };
  if (!wanted.dtypes.empty() && std::ranges::none_of(wanted.dtypes, is_mine)) {
    reject(wanted.name, " must be ", joined(wanted.dtypes, " or ", printed), ", not ", printed(dtype_), ".");
  }
  const auto shape = nb::cast<nb::tuple>(nb::getattr(value, names.shape));
  if (!fits(shape, wanted.sizes)) {
    const auto describe = [](Offset size) { return size == any_size ? "any" : std::to_string(size); };
    reject(wanted.name, " must have the shape [", joined(wanted.sizes, ", ", describe), "], not [",
           joined(shape, ", ", printed), "].");
  }
  if (!wanted.strided && !truth(call_method(value, names.is_contiguous))) {
    reject(wanted.name, " must be contiguous. Call .contiguous() on it.");
  }
  read_sizes(shape);
}

Tensor::Tensor(nb::handle value) {
  if (value.is_none()) return;
  object_ = nb::borrow(value);
  dtype_ = nb::getattr(value, torch().dtype);
  read_sizes(nb::cast<nb::tuple>(nb::getattr(value, torch().shape)));
}

void Tensor::read_sizes(const nb::tuple& shape) {
  if (shape.size() == 0) return;  // NOLINT(readability-container-size-empty): nanobind 2.5 has no `empty`.
  first_size_ = integer(shape[0]);
  last_size_ = integer(shape[shape.size() - 1]);
}

int Tensor::item_bytes() const {
  if (item_bytes_ == 0) item_bytes_ = static_cast<int>(integer(nb::getattr(dtype_, torch().itemsize)));
  return item_bytes_;
}

Tensor Tensor::rows(nb::handle value, const Wanted& wanted) {
  Tensor tensor{value, wanted};
  const Offset hidden = tensor.last_size();
  if (hidden % 8 != 0 || hidden <= 0 || hidden > longest_row / tensor.item_bytes()) {
    reject(wanted.name, "'s hidden size is ", hidden, ". Use a positive multiple of 8, of at most 16 MiB a row.");
  }
  return tensor;
}

nb::object Tensor::new_empty(Sizes sizes) const { return SizeArguments{sizes}.new_empty(object_); }

nb::object Tensor::new_plain(Sizes sizes) const {
  if (object_.type().is(torch().tensor)) return new_empty(sizes);  // It is quicker than `empty`.
  return empty(sizes, dtype_, nb::getattr(object_, torch().device));
}

nb::object empty(Sizes sizes, nb::handle dtype, nb::handle device) { return SizeArguments{sizes}.empty(dtype, device); }

void* data_of(nb::handle tensor) {
  if (tensor.is_none()) return nullptr;
  void* const data = PyLong_AsVoidPtr(call_method(tensor, torch().data_ptr).ptr());
  if (data == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error{};
  return data;
}

}  // namespace pagewell::bindings::transfer
