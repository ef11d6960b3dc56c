// Finds the best fit: the smallest hole that is large enough, and the lowest among equals. The answer depends on the
// set of holes alone, not on their history, so a repeating program gets repeating offsets.
//
// A bitmap finds the size's bin, and each bin is a treap, which seldom holds more than a few holes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "base/mix.h"
#include "heap/layout.h"

namespace pagewell {

class HoleIndex {
 public:
  /// Makes room for holes up to `size`, so that `insert` never allocates.
  void admit(Bytes size) { roots_.resize(std::max(roots_.size(), bin_of(size) + 1)); }

  void insert(Span* hole) {
    const std::size_t bin = bin_of(hole->size);
    Span** link = &roots_[bin];
    while (*link != nullptr && priority(*link) > priority(hole)) link = child_towards(*link, hole);
    // Split what hangs here around the newcomer.
    Span* rest = *link;
    Span** lower = &hole->left;
    Span** higher = &hole->right;
    while (rest != nullptr) {
      if (precedes(rest, hole)) {
        *lower = rest;
        lower = &rest->right;
        rest = rest->right;
      } else {
        *higher = rest;
        higher = &rest->left;
        rest = rest->left;
      }
    }
    *lower = *higher = nullptr;
    *link = hole;
    occupied_[bin / 64] |= bit(bin);
  }

  void erase(Span* hole) {
    const std::size_t bin = bin_of(hole->size);
    Span** link = &roots_[bin];
    while (*link != hole) link = child_towards(*link, hole);
    // Merge its children into its place.
    Span* lower = hole->left;
    Span* higher = hole->right;
    while (lower != nullptr && higher != nullptr) {
      if (priority(lower) > priority(higher)) {
        *link = lower;
        link = &lower->right;
        lower = lower->right;
      } else {
        *link = higher;
        link = &higher->left;
        higher = higher->left;
      }
    }
    *link = lower != nullptr ? lower : higher;
    if (roots_[bin] == nullptr) occupied_[bin / 64] &= ~bit(bin);
  }

  [[nodiscard]] Span* best_fit(Bytes size) const {
    return first_from(bin_of(size), [size](const Span* hole) { return hole->size >= size; });
  }

  /// The next best after `hole`.
  [[nodiscard]] Span* next(const Span* hole) const {
    return first_from(bin_of(hole->size), [hole](const Span* other) { return precedes(hole, other); });
  }

 private:
  static constexpr unsigned bin_bits = 5;  // 32 bins between two powers of two.
  static constexpr std::size_t words = (std::size_t{64} << bin_bits) / 64;

  static std::size_t bin_of(Bytes size) {
    const auto shift = static_cast<unsigned>(std::bit_width(raw(size) >> (bin_bits + 1)));
    return (std::size_t{shift} << bin_bits) + (raw(size) >> shift);
  }
  static std::uint64_t bit(std::size_t bin) { return std::uint64_t{1} << (bin % 64); }
  static std::uint64_t priority(const Span* hole) { return mix(raw(to_address(hole))); }
  static bool precedes(const Span* a, const Span* b) {
    if (a->size != b->size) return a->size < b->size;
    return a->extent == b->extent ? a->offset < b->offset : a->extent->serial < b->extent->serial;
  }
  static Span** child_towards(Span* parent, const Span* hole) {
    return precedes(hole, parent) ? &parent->left : &parent->right;
  }

  /// The first hole in `bin` that `suits`, or else the first of a later bin.
  template <class Suits>
  [[nodiscard]] Span* first_from(std::size_t bin, Suits suits) const {
    if (bin >= roots_.size()) return nullptr;
    Span* found = nullptr;
    for (Span* hole = roots_[bin]; hole != nullptr;) {
      if (suits(hole)) {
        found = hole;
        hole = hole->left;
      } else {
        hole = hole->right;
      }
    }
    if (found != nullptr) return found;

    ++bin;
    std::size_t word = bin / 64;
    std::uint64_t later = occupied_[word] & ~(bit(bin) - 1);
    while (later == 0) {
      if (++word == words) return nullptr;
      later = occupied_[word];
    }
    found = roots_[word * 64 + static_cast<std::size_t>(std::countr_zero(later))];
    while (found->left != nullptr) found = found->left;
    return found;
  }

  std::array<std::uint64_t, words> occupied_{};
  std::vector<Span*> roots_;
};

}  // namespace pagewell
