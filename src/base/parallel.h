#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/error.h"

namespace pagewell {

/// Enough to fill a host link or a fast disk.
inline constexpr std::size_t most_workers = 8;

/// Calls `work(worker, index)` for each index below `count`, about in order, on up to `workers` threads. The first
/// exception stops it, and is thrown once every thread has ended.
template <class Work>
void in_parallel(std::size_t count, const Work& work, std::size_t workers = most_workers) {
  std::atomic<std::size_t> next{0};
  std::once_flag failed;
  std::exception_ptr failure;
  const auto run = [&](std::size_t worker) {
    try {
      for (std::size_t index = next++; index < count; index = next++) work(worker, index);
    } catch (...) {
      next = count;
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  };
  {
    std::vector<std::jthread> threads;
    // Where threads cannot be had, this one does more.
    attempt([&] {
      for (std::size_t worker = 1; worker < std::min(count, workers); ++worker) threads.emplace_back(run, worker);
    });
    run(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pagewell
