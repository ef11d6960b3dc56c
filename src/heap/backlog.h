// Frees that wait a moment, while their records come into the cache.
//
// A free reads the table, then the block, then its neighbours, and each read waits for the one before. Once the records
// outgrow the cache, those waits are most of its time. Here each new free starts the next read of those before it.
#pragma once

#include <array>
#include <cstddef>

#include "heap/block_table.h"

namespace pagewell {

class Backlog {
 public:
  /// With fewer blocks the records stay in the cache, and nothing waits.
  static constexpr std::size_t least_blocks = 16'384;

  struct Entry {
    Address freed{};
    const Span* likely = nullptr;
    const Span* successor = nullptr;  // Allocated after this free. It is counted after it too, so peaks are exact.
  };

  [[nodiscard]] bool any() const { return begin_ != end_; }
  [[nodiscard]] bool full() const { return end_ - begin_ == depth; }
  /// Not when empty.
  Entry& newest() { return at(end_ - 1); }
  Entry pop() { return at(begin_++); }

  /// Not when full.
  void push(Address address, const BlockTable& owned) {
    owned.expect(address);
    if (end_ - begin_ >= 1) {
      newest().likely = owned.guess(newest().freed);
      __builtin_prefetch(newest().likely, 1);
    }
    if (const Span* const block = end_ - begin_ >= 2 ? at(end_ - 2).likely : nullptr) block->expect_neighbours();
    at(end_++) = {.freed = address};
  }

 private:
  static constexpr std::size_t depth = 4;  // One for each read, and the free itself.

  Entry& at(std::size_t index) { return entries_[index % depth]; }

  std::array<Entry, depth> entries_{};
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace pagewell
