// Finds an owned block by its address. Open addressing, because a node-based map would allocate on the warm path.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "base/mix.h"
#include "heap/layout.h"

namespace pagewell {

class BlockTable {
 public:
  [[nodiscard]] std::size_t size() const { return count_; }

  /// Makes sure that the next `insert` allocates nothing.
  void prepare() {
    if (count_ * 4 >= entries_.size()) [[unlikely]] {
      grow();
    }
  }

  void insert(Address address, Span* block) {
    entries_[position_of(address)] = {.address = address, .block = block};
    ++count_;
  }

  [[nodiscard]] Span* find(Address address) const { return entries_[position_of(address)].block; }

  /// Removes the block and returns it, or null.
  Span* take(Address address) {
    std::size_t gap = position_of(address);
    Span* const block = entries_[gap].block;
    if (block == nullptr) return nullptr;
    // Pull back each later entry whose probe passed through the gap.
    for (std::size_t at = step(gap); entries_[at].block != nullptr; at = step(at)) {
      if (((at - start_of(entries_[at].address)) & mask()) >= ((at - gap) & mask())) {
        entries_[gap] = entries_[at];
        gap = at;
      }
    }
    entries_[gap] = {};
    --count_;
    return block;
  }

 private:
  struct Entry {
    Address address{};
    Span* block = nullptr;
  };

  [[nodiscard]] std::size_t mask() const { return entries_.size() - 1; }
  [[nodiscard]] std::size_t step(std::size_t at) const { return (at + 1) & mask(); }
  [[nodiscard]] std::size_t start_of(Address address) const { return mix(raw(address)) & mask(); }

  [[nodiscard]] std::size_t position_of(Address address) const {
    std::size_t at = start_of(address);
    while (entries_[at].block != nullptr && entries_[at].address != address) at = step(at);
    return at;
  }

  void grow() {
    for (const Entry& entry : std::exchange(entries_, std::vector<Entry>(entries_.size() * 2))) {
      if (entry.block != nullptr) entries_[position_of(entry.address)] = entry;
    }
  }

  std::vector<Entry> entries_ = std::vector<Entry>(64);
  std::size_t count_ = 0;
};

}  // namespace pagewell
