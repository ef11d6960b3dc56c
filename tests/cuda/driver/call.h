// How a call enters the double, and the two ways in which it is refused.
#pragma once

#include <cuda.h>

#include <functional>
#include <source_location>
#include <string_view>

namespace cuda_double {

/// Runs `body` under the double's one lock, and returns the result that it was refused with, if any. Everything else
/// in this namespace is called from such a body.
CUresult call(const std::function<void()>& body, std::source_location caller = std::source_location::current());

/// Refuses the current call unless `condition` holds.
void require(bool condition, CUresult refusal = CUDA_ERROR_INVALID_VALUE);

/// Aborts unless `condition` holds. It is for what crashes or corrupts a real process, and for calls whose results
/// callers tend to ignore.
void forbid_unless(bool condition, const char* misuse);

/// Lets other threads' calls run until `condition` holds.
void wait_until(const std::function<bool()>& condition);

/// From now on every call is refused, as it is once the real driver's exit handler has run.
void shut_down();

/// Whether DOUBLE_FAULT, a list with commas, names `fault`.
bool has_fault(std::string_view fault);

}  // namespace cuda_double

/// Sends the process `signal` as it next enters a function whose name has `name` in it.
extern "C" void double_signal_at(const char* name, int signal);
