#pragma once

#include <cstdint>
#include <random>

namespace pagewell {

/// From the system's entropy, and never zero.
inline std::uint64_t random_number() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>{1}(source);
}

}  // namespace pagewell
