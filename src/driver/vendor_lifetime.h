#pragma once

#include <atomic>
#include <cstdlib>
#include <limits>

#include "base/fork.h"
#include "base/threads.h"

namespace pagewell {

/// How long a vendor's library may be called: not once exit has begun, nor in a child forked after it started.
class VendorLifetime {
 public:
  /// Comes just after the library has started. Exit handlers run newest first, so ours precedes its own.
  void begin() {
    forks_ = fork_count();
    (void)std::atexit([] {
      stop_threads();
      exiting_ = true;
    });
  }

  /// Null until it is over.
  [[nodiscard]] const char* why_over() const {
    if (forks_ < fork_count()) return "this process was forked from one that used it. Start it with the 'spawn' method";
    return exiting_ ? "the process is exiting" : nullptr;
  }

 private:
  static inline std::atomic<bool> exiting_{false};
  std::atomic<std::uint64_t> forks_{std::numeric_limits<std::uint64_t>::max()};
};

}  // namespace pagewell
