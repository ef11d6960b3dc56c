#pragma once

#include <nanobind/nanobind.h>

#include <string_view>
#include <utility>

namespace pagewell::bindings {

namespace nb = nanobind;

/// For every call that takes a heap's lock: the thread that holds it may be waiting for the device, or for the GIL.
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// Text comes as bytes where it need not be UTF-8.
inline std::string_view text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// One part of `pagewell._core`. Each file defines one, and the module binds them all when it is imported.
struct Part {
  using Bind = void (*)(nb::module_& core);

  explicit Part(Bind function) noexcept : bind{function}, next{std::exchange(first, this)} {}

  Bind bind;
  const Part* next;
  static inline const Part* first = nullptr;
};

}  // namespace pagewell::bindings
