// Assertions for code that also runs under the fuzzer, where there is no GoogleTest.
#pragma once

#include <optional>
#include <stdexcept>

#include "base/error.h"

namespace pagewell::testing {

/// Not an `Error`, so that it is never taken for one of the heap's refusals.
class Broken : public std::logic_error {
  using std::logic_error::logic_error;
};

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw Broken{concat(parts...)};
}

/// Empty if the call succeeds.
template <class Call>
std::optional<Code> failure_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.code();
  }
  return std::nullopt;
}

}  // namespace pagewell::testing
