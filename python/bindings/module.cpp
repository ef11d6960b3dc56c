// pagewell._core: the private bridge from Python to libpagewell.
#include <nanobind/nanobind.h>

#include <exception>

#include "base/error.h"

namespace nb = nanobind;

void bind_heap(nb::module_& module);
void bind_replay(nb::module_& module);

namespace {

PyObject* exception_type(pagewell::Code code) {
  switch (code) {
    case pagewell::Code::invalid_argument:
      return PyExc_ValueError;
    case pagewell::Code::out_of_memory:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const pagewell::Error& error) {
    // Unlike PyErr_SetString, this keeps a message that quotes bytes that are not UTF-8.
    PyErr_Format(exception_type(error.code()), "%s", error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::register_exception_translator(translate);
  bind_heap(module);
  bind_replay(module);
}
