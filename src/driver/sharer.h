// The part of a driver that lets other processes and devices at its memory. Any thread may call.
#pragma once

#include <cstdint>

#include "base/units.h"

namespace pagewell {

/// What a region's blocks are made of.
enum class Memory : std::uint8_t {
  paged,         // The heap's pages.
  transferable,  // One physical handle a block, which network cards and other nodes can map.
  plain,         // From the vendor's ordinary allocator, whose own IPC works on it.
};

class Sharer {
 public:
  Sharer() = default;
  Sharer(const Sharer&) = delete;
  Sharer& operator=(const Sharer&) = delete;
  virtual ~Sharer() = default;

  /// Usable memory in one piece. `kind` is not `paged`, and `size` is a multiple of the small page.
  virtual Address allocate(Memory kind, Bytes size) = 0;
  /// Takes exactly one allocation. No unfinished work uses it.
  virtual void free(Memory kind, Range segment) = 0;
};

}  // namespace pagewell
