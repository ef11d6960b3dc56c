// Times whichever allocator PyTorch has for a device. bench_latency.py compiles and loads this.
#include <c10/core/Allocator.h>

#include <chrono>
#include <iostream>

#include "churn.h"

/// Writes each round's nanoseconds for one free and one allocation, and calls `after_round` between rounds. Returns
/// false, having said why, if an allocation fails.
extern "C" bool time_rounds(bool cuda, int live_blocks, int iterations, int rounds, double* nanoseconds,
                            void (*after_round)()) try {
  c10::Allocator& allocator = *c10::GetAllocator(cuda ? c10::kCUDA : c10::kCPU);
  std::vector<c10::DataPtr> live(live_blocks);
  pagewell::benchmarks::Churn churn{live.size()};
  for (c10::DataPtr& block : live) block = allocator.allocate(churn.size());

  for (int round = 0; round < rounds; ++round) {
    const auto replacements = churn.replacements(iterations);
    const auto start = std::chrono::steady_clock::now();
    for (const auto& [slot, size] : replacements) {
      live[slot].clear();
      live[slot] = allocator.allocate(size);
    }
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    nanoseconds[round] = took.count() / iterations;
    after_round();
  }
  return true;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return false;
}
