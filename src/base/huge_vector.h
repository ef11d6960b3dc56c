#pragma once

#include <sys/mman.h>

#include <new>
#include <vector>

#include "base/host_memory.h"

namespace pagewell {

/// Puts large arrays in huge pages. Read at random, they would miss the address cache, which is dear in a VM.
template <class Item>
struct HugeAllocator {
  using value_type = Item;

  Item* allocate(std::size_t count) {
    const Bytes size = round_up(Bytes{count * sizeof(Item)}, Bytes{raw(alignment(count))});
    void* const items = ::operator new(raw(size), alignment(count));
    if (size >= huge_page) madvise(items, raw(size), MADV_HUGEPAGE);
    return static_cast<Item*>(items);
  }
  void deallocate(Item* items, std::size_t count) noexcept { ::operator delete(items, alignment(count)); }
  friend bool operator==(HugeAllocator, HugeAllocator) = default;

 private:
  static std::align_val_t alignment(std::size_t count) {
    return std::align_val_t{count * sizeof(Item) >= raw(huge_page) / 4 ? raw(huge_page) : alignof(Item)};
  }
};

template <class Item>
using HugeVector = std::vector<Item, HugeAllocator<Item>>;

}  // namespace pagewell
