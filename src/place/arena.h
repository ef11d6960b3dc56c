// Placement: which offset a block gets. An arena serves one stream, so a hole can be used again at once, and it knows
// nothing of drivers.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "base/huge_vector.h"
#include "place/hole_index.h"
#include "place/layout.h"
#include "place/types.h"

namespace pagewell {

/// Where a block would go.
struct Spot {
  Span* hole = nullptr;
  Bytes offset{};
  std::uint32_t new_pages = 0;  // Slots under it that have no page yet.

  explicit operator bool() const { return hole != nullptr; }
};

/// Where the pages of one region's blocks are. Its arenas all point to the one record, which only a move changes.
struct Residence {
  bool moving = false;  // Allocations wait until the move ends.
  bool paused = false;  // Its slots are saved, and its blocks are in no segment.
  Bytes spilled{};      // While it is paused: how much of it was on the host, and may go back there.
};

/// What an arena's blocks have in common.
struct ArenaTraits {
  Stream stream{};
  PoolId pool{};
  RegionId region{};
  Residence* residence = nullptr;
  bool external = false;                  // Its stream is, and may last for only one request.
  bool spills = false;                    // Slots may get host pages.
  std::shared_ptr<SegmentSource> source;  // If set, extents come from it, with their own memory.

  /// A pool's slots keep their pages when their blocks go, since a graph may have the addresses baked in.
  [[nodiscard]] bool keeps_pages() const { return pool != PoolId{}; }
};

class Arena : public ArenaTraits {
 public:
  enum class Kind : std::uint8_t { small, large, giant };

  Arena(const ArenaTraits& traits, const Capabilities& capabilities, Kind kind)
      : ArenaTraits{traits},
        page_size{kind == Kind::small   ? capabilities.small_page
                  : kind == Kind::large ? capabilities.large_page
                                        : capabilities.largest_page()},
        small{kind == Kind::small},
        holes_{capabilities.alignment} {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() = default;

  /// How many holes are usually worth a look.
  [[nodiscard]] std::size_t candidates_for(Bytes size) const;
  /// Of the `candidates` best fits, and of their two ends, the first that needs the fewest new pages.
  [[nodiscard]] Spot find_spot(Bytes size, std::size_t candidates) const;

  /// Makes sure that the next `carve` allocates nothing.
  void prepare();
  /// Cuts a pending block out of the hole.
  Span* carve(Span* hole, Bytes offset, Bytes size) noexcept;
  /// Turns the block into a hole, joined with its neighbours.
  void dissolve(Span* block) noexcept;

  Extent& add_extent(Range range, std::uint32_t serial);
  /// It is empty.
  void remove_extent(Extent& extent);

  [[nodiscard]] std::list<Extent>& extents() { return extents_; }
  /// Each extent, and after it its fine twin.
  [[nodiscard]] std::vector<Extent*> extents_with_twins();
  /// Every span that is live, in the order of their offsets.
  [[nodiscard]] std::vector<Span*> live_blocks() const;
  [[nodiscard]] bool unused() const { return extents_.empty(); }
  [[nodiscard]] const HoleIndex& holes() const { return holes_; }

  const Bytes page_size;
  const bool small;
  Bytes live{};
  Bytes freed{};   // In all its life.
  Bytes saved{};   // The pages that its saved slots need.
  Bytes backed{};  // The pages of its slots, or its segments from a source.
  Epoch last_free = 0;

 private:
  Span* new_span() noexcept;
  void recycle(Span* span) noexcept;
  Span* split(Span* span, Bytes at) noexcept;
  void absorb_next(Span* span) noexcept;

  HoleIndex holes_;
  std::list<Extent> extents_;
  std::vector<HugeVector<Span>> spans_;
  Span* spare_spans_ = nullptr;  // Linked through `after`.
};

}  // namespace pagewell
