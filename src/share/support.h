// What both sides of sharing need.
#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>

#include "base/finally.h"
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

/// Detached, and deaf to the program's signals.
template <class Body>
void start_thread(const Body& body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const Finally restore{[&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); }};
  std::thread thread{body};
  pthread_setname_np(thread.native_handle(), "pagewell-share");
  thread.detach();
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
