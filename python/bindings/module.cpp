// pagewell._core: the private bridge from Python to libpagewell.
#include <nanobind/nanobind.h>

#include <exception>

#include "base/error.h"
#include "parts.h"

namespace {

PyObject* exception_type(pagewell::Code code) {
  switch (code) {
    case pagewell::Code::invalid_argument:
      return PyExc_ValueError;
    case pagewell::Code::out_of_memory:
      return PyExc_MemoryError;
    case pagewell::Code::storage:
    case pagewell::Code::damaged:
      return PyExc_OSError;
    case pagewell::Code::timed_out:
      return PyExc_TimeoutError;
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
  nanobind::register_exception_translator(translate);
  for (const auto* part = pagewell::bindings::Part::first; part != nullptr; part = part->next) part->bind(module);
}
