#pragma once

#include <cstdint>

namespace pagewell {

/// Spreads a number over all 64 bits, cheaply. `std::hash` is the identity, and addresses end in many zeroes.
constexpr std::uint64_t mix(std::uint64_t value) {
  constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15U;
  value *= golden_ratio;
  value = (value ^ (value >> 32U)) * golden_ratio;
  return value ^ (value >> 32U);
}

}  // namespace pagewell
