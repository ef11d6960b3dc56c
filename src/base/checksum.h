#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "base/mix.h"

namespace pagewell {

/// Of a record that other processes may read half written, but for its first word, where the result is kept.
inline std::uint64_t checksum(std::span<const std::byte> record) {
  std::uint64_t sum = 1;
  for (std::size_t at = sizeof sum; at < record.size(); at += sizeof sum) {
    std::uint64_t word = 0;
    std::memcpy(&word, &record[at], std::min(sizeof word, record.size() - at));
    sum = mix(sum + word);
  }
  return sum;
}

}  // namespace pagewell
