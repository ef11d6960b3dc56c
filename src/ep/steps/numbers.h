// BF16 and FP8, by integer arithmetic, so that every device gives the same bits.
#pragma once

#include "ep/steps/team.h"

namespace pagewell::ep {

inline constexpr int unit_channels = 8;  // BF16 values in a `Unit<4>`.

inline float channel_of(const Unit<4>& unit, int channel) {
  const unsigned pair = unit.word[channel / 2];
  return float_of(channel % 2 == 0 ? pair << 16U : pair & 0xffff0000U);
}

/// To nearest even. The result is in the upper half.
inline unsigned bf16_of(float value) {
  const unsigned bits = bits_of(value);
  return value != value ? 0x7fff0000U : (bits + 0x7fffU + (bits >> 16U & 1U)) & 0xffff0000U;
}

/// To nearest even, saturating at 448.
inline unsigned e4m3_of(float value) {
  const unsigned sign = bits_of(value) >> 24U & 0x80U;
  const unsigned size = bits_of(value) & 0x7fffffffU;
  if (value != value) return 0x7fU;
  if (size >= bits_of(448.0F)) return sign | 0x7eU;
  // Below 2^-6 the step is 2^-9, which is also the step of floats at 2^14.
  if (size < bits_of(0x1p-6F)) return sign | (bits_of(float_of(size) + 0x1p14F) - bits_of(0x1p14F));
  return sign | (size + 0x7ffffU + (size >> 20U & 1U) - (120U << 23U)) >> 20U;
}

}  // namespace pagewell::ep
