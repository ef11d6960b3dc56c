// The allocation pattern of the latency benchmarks: among a fixed number of live blocks, replace one at random.
#pragma once

#include <cmath>
#include <cstddef>
#include <random>
#include <vector>

namespace pagewell::benchmarks {

struct Replacement {
  std::size_t slot;
  std::size_t size;
};

/// Draws ahead, so that the random numbers cost nothing while the clock runs. Every instance draws the same.
class Churn {
 public:
  explicit Churn(std::size_t live_blocks) : slots_{0, live_blocks - 1} {}

  /// From 512 B to 8 MiB, log-uniform.
  std::size_t size() { return static_cast<std::size_t>(std::exp2(exponents_(engine_))); }

  std::vector<Replacement> replacements(std::size_t count) {
    std::vector<Replacement> drawn(count);
    for (Replacement& one : drawn) one = {.slot = slots_(engine_), .size = size()};
    return drawn;
  }

 private:
  std::mt19937_64 engine_;
  std::uniform_int_distribution<std::size_t> slots_;
  std::uniform_real_distribution<double> exponents_{9, 23};
};

}  // namespace pagewell::benchmarks
