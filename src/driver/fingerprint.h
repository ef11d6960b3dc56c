// A 128-bit summary of memory, cheap enough to take at the speed of the device.
//
// Each 16-byte word goes through seven rounds of the Philox-2x64 permutation, keyed by the seed and the word's
// position, and the results are summed. A change to one word always shows. Any other change hides with a chance of
// about 2^-128, unless it was made with knowledge of the seed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace pagewell {

struct Fingerprint {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  static constexpr int rounds = 7;
  static constexpr std::size_t word_size = 16;
  static constexpr std::uint64_t multiplier = 0xd2b74407b1ce6e93U;
  static constexpr std::uint64_t round_step = 0x9e3779b97f4a7c15U;
  static constexpr std::uint64_t word_step = 0xbb67ae8584caa73bU;

  Fingerprint& operator+=(Fingerprint other) {
    low += other.low;
    high += other.high;
    return *this;
  }
  friend bool operator==(const Fingerprint&, const Fingerprint&) = default;
};

/// The definition, which every driver's version must match. `bytes` are whole words.
inline Fingerprint fingerprint_of(std::span<const std::byte> bytes, std::uint64_t seed) {
  __extension__ using Wide = unsigned __int128;
  Fingerprint sum;
  for (std::size_t at = 0; at < bytes.size(); at += Fingerprint::word_size, seed += Fingerprint::word_step) {
    Fingerprint word;
    std::memcpy(&word.low, &bytes[at], sizeof word.low);
    std::memcpy(&word.high, &bytes[at + sizeof word.low], sizeof word.high);
    std::uint64_t key = seed;
#pragma GCC unroll 7
    for (int round = 0; round < Fingerprint::rounds; ++round, key += Fingerprint::round_step) {
      const Wide product = Wide{word.low} * Fingerprint::multiplier;
      word = {.low = static_cast<std::uint64_t>(product >> 64U) ^ key ^ word.high,
              .high = static_cast<std::uint64_t>(product)};
    }
    sum += word;
  }
  return sum;
}

}  // namespace pagewell
