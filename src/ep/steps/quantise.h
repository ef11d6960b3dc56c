// BF16 rows to FP8, with a scale for each 128 channels.
#pragma once

#include "ep/steps/numbers.h"

namespace pagewell::ep {

/// `x` to `out` and `out_scales`. The shape is the output's, so a row has `row_bytes` channels.
inline void quantise(const Call& call) {
  const int channels = row_bytes_of(call);
  const int groups = call.shape.scales * (call.pack_scales != 0 ? 4 : 1);
  const int own = block_thread() % scale_threads * unit_channels;
  for (Offset item = grid_thread() / scale_threads; item < Offset{call.tokens} * groups;
       item += grid_size() / scale_threads) {
    const int begin = static_cast<int>(item % groups) * scale_channels;
    const int end = least(begin + scale_channels, channels);
    const Offset row = item / groups * channels;

    float largest = 1e-4F;
    for (int at = begin + own; at < end; at += scale_threads * unit_channels) {
      const Unit<4> unit = load<4>(call.x + (row + at) * 2);
      PAGEWELL_UNROLL
      for (int channel = 0; channel < unit_channels; ++channel) {
        const float size = float_of(bits_of(channel_of(unit, channel)) & 0x7fffffffU);
        largest = size > largest ? size : largest;
      }
    }
    largest = max_over_scale_threads(largest);

    unsigned scale = bits_of(largest * (1.0F / 448.0F));
    if (call.round_scales != 0) scale = (scale + 0x7fffffU) & 0x7f800000U;
    const float factor = call.round_scales != 0 ? 1.0F / float_of(scale) : 448.0F / largest;
    for (int at = begin + own; at < end; at += scale_threads * unit_channels) {
      const Unit<4> unit = load<4>(call.x + (row + at) * 2);
      Unit<2> small{};
      PAGEWELL_UNROLL
      for (int channel = 0; channel < unit_channels; channel += 2) {
        const unsigned pair = e4m3_pair_of(channel_of(unit, channel) * factor, channel_of(unit, channel + 1) * factor);
        small.word[channel / 4] |= pair << (channel % 4 * 8);
      }
      store(call.out + row + at, small);
    }

    if (own != 0) continue;
    if (call.pack_scales != 0) {
      reinterpret_cast<unsigned char*>(call.out_scales)[item] =
          static_cast<unsigned char>(begin < end ? scale >> 23U : 0);
    } else {
      call.out_scales[item] = static_cast<int>(scale);
    }
  }
}

}  // namespace pagewell::ep
