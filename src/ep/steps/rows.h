// Copying and adding one part of a row, with one warp.
#pragma once

#include "ep/steps/numbers.h"

namespace pagewell::ep {

struct Part {
  int begin, end;  // Bytes.
};

inline Part part_of(const Call& call, int index) {
  return {index * call.part_bytes, least((index + 1) * call.part_bytes, row_bytes_of(call))};
}

template <int words>
void spread_units(const char* from, char* const* targets, int count, Part part) {
  constexpr int batch = 4;  // Loads in flight.
  constexpr int step = warp_size * words * 4;
  for (int at = part.begin + warp_thread() * words * 4; at < part.end; at += batch * step) {
    Unit<words> units[batch]{};
    PAGEWELL_UNROLL
    for (int index = 0; index < batch; ++index) {
      if (from != nullptr && at + index * step < part.end) units[index] = load<words>(from + at + Offset{index} * step);
    }
    for (int target = 0; target < count; ++target) {
      char* const to = targets[target];
      if (to == nullptr) continue;
      PAGEWELL_UNROLL
      for (int index = 0; index < batch; ++index) {
        if (at + index * step < part.end) store(to + at + Offset{index} * step, units[index]);
      }
    }
  }
}

/// Reads once, and writes to each target that is not null. With nothing to read, it writes zeroes.
inline void spread(const Call& call, const char* from, char* const* targets, int count, Part part) {
  if (row_bytes_of(call) % 16 == 0) {
    spread_units<4>(from, targets, count, part);
  } else {
    spread_units<2>(from, targets, count, part);
  }
}

enum class Sum : unsigned char {
  plain,
  grouped,   // Each run of terms up to one that closes is added and rounded first.
  weighted,  // One rounding a term.
};

/// BF16 rows, in the order of addition. Null ones are skipped.
struct Terms {
  const char* rows[most_columns];
  float weights[most_columns];
  bool closes[most_columns];
};

template <Sum kind>
void add_term(const Terms& terms, int term, const Unit<4>& unit, float* total, float* group) {
  PAGEWELL_UNROLL
  for (int channel = 0; channel < unit_channels; ++channel) {
    const float value = channel_of(unit, channel);
    if constexpr (kind == Sum::plain) total[channel] += value;
    if constexpr (kind == Sum::grouped) group[channel] += value;
    if constexpr (kind == Sum::weighted) total[channel] = multiply_add(terms.weights[term], value, total[channel]);
  }
  if (kind == Sum::grouped && terms.closes[term]) {
    PAGEWELL_UNROLL
    for (int channel = 0; channel < unit_channels; ++channel) {
      total[channel] += float_of(bf16_of(group[channel]));
      group[channel] = 0;
    }
  }
}

/// Adds the biases that are not null, then the terms, in float32.
template <Sum kind>
void add_up(const Call& call, const Terms& terms, const char* const (&biases)[2], char* out, Part part) {
  constexpr int batch = least(most_columns, 8);  // Loads in flight.
  for (int at = part.begin + warp_thread() * 16; at < part.end; at += warp_size * 16) {
    float total[unit_channels]{};
    float group[unit_channels]{};
    PAGEWELL_UNROLL
    for (const char* const bias : biases) {
      if (bias != nullptr) add_term<Sum::plain>(terms, 0, load<4>(bias + at), total, group);
    }
    for (int first = 0; first < topk_of(call); first += batch) {
      Unit<4> units[batch];
      unsigned present = 0;
      PAGEWELL_UNROLL
      for (int index = 0; index < batch; ++index) {
        const char* const row = first + index < topk_of(call) ? terms.rows[first + index] : nullptr;
        units[index] = {};
        if (row != nullptr) units[index] = load<4>(row + at);
        present |= row != nullptr ? 1U << index : 0;
      }
      PAGEWELL_UNROLL
      for (int index = 0; index < batch; ++index) {
        if ((present >> index & 1U) != 0) add_term<kind>(terms, first + index, units[index], total, group);
      }
    }
    Unit<4> sum;
    PAGEWELL_UNROLL
    for (int word = 0; word < 4; ++word) {
      const float* const pair = total + Offset{2} * word;
      sum.word[word] = bf16_of(pair[0]) >> 16U | bf16_of(pair[1]);
    }
    store(out + at, sum);
  }
}

}  // namespace pagewell::ep
