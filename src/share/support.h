// What both sides of sharing need.
#pragma once

#include "base/text.h"
#include "driver/wait_for_all.h"
#include "heap/heap.h"
#include "share/message.h"

namespace pagewell::share {

inline void check_name(const std::string& name) {
  if (name.empty() || name.size() > longest_name) {
    throw Error{Code::invalid_argument, "a name takes 1 to ", longest_name, " bytes, and this one has ", name.size()};
  }
}

/// False, at once, during a graph capture.
inline bool wait_for_device(Heap& heap) {
  return heap.between_captures([&] { wait_for_all(heap.driver()); });
}

/// Runs `step`, and puts "cannot `action`: " before its error.
template <class Step>
auto explained(const std::string& action, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    const std::string_view reason = error.what();
    throw Error{error.code(), "cannot ", action, ": ", reason, reason.ends_with('.') ? "" : "."};
  }
}

}  // namespace pagewell::share
