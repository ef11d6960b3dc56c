#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <optional>

#include "support/operations.h"

/// The first two bytes choose a fault, or none; the rest is a program.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace pagewell::testing;
  if (size < 2) return 0;
  std::optional<Fault> fault;
  if (data[0] >= 128) fault = {.call = data[1], .lasting = (data[0] & 1U) != 0, .exhaustion = (data[0] & 2U) != 0};
  const Outcome outcome = run_program({data + 2, size - 2}, fault);
  if (outcome.failure.empty()) return 0;
  std::cerr << outcome.steps << outcome.failure << '\n';
  std::abort();
}
