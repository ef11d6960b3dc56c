// The heap's half of pausing: taking pages from under blocks, and putting pages back. Contents are the caller's job.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "heap/heap.h"
#include "heap/lock.h"

namespace pagewell {

/// Names a slot for as long as it has blocks, whichever page or address it has.
struct SlotId {
  std::uint32_t extent = 0;
  Bytes offset{};

  friend auto operator<=>(const SlotId&, const SlotId&) = default;
};

/// A page with blocks in it.
struct LivePage {
  SlotId id;
  Range range;
  Bytes extent_size{};
};

/// Copies one mapped page's contents, to or from wherever they wait.
using PageCopy = std::function<void(Range)>;

class PauseListener {
 public:
  virtual ~PauseListener() = default;
  /// The last block of a paused slot was freed. Runs under the heap's lock, perhaps during a capture.
  virtual void emptied(RegionId region, SlotId slot) noexcept = 0;
};

/// Holds the heap's lock, so nothing is allocated or freed while it lives.
class Suspension {
 public:
  explicit Suspension(Heap& heap);
  Suspension(Suspension&&) = default;
  /// Tells the budget what is paused.
  ~Suspension();

  /// One listener at a time, or null.
  void listen(PauseListener* listener);
  [[nodiscard]] bool capturing() const;
  /// Waits for every stream of the device. Comes before `pause` and `refill`. Not during a capture.
  void quiesce();

  /// In the order of their ids. None while the region is paused.
  [[nodiscard]] std::vector<LivePage> live_pages(RegionId region) const;
  /// The region that `address` belongs to, and its place there (not rounded to a slot).
  [[nodiscard]] std::optional<std::pair<RegionId, SlotId>> locate(Address address) const;

  /// Gets all that `pause` needs, so that it cannot fail. `Code::wrong_state` if a block is leased.
  void prepare_pause(RegionId region);
  /// Makes the region's pages idle.
  void pause(RegionId region) noexcept;
  /// Gives every idle page back, as far as the driver lets it.
  void release_idle() noexcept;

  /// What the regions need of the device to resume.
  [[nodiscard]] Bytes room_needed(std::span<const RegionId> regions) const;
  /// Throws `Code::out_of_memory`, with no change, if the regions' pages clearly do not fit.
  void require_room(std::span<const RegionId> regions) const;
  /// Maps pages at the region's addresses. `arrived` gets those with blocks a batch at a time, so that copying can
  /// overlap mapping. `resume` or `undo_refill` must follow, whether or not it throws.
  void refill(RegionId region, const std::function<void(std::span<const LivePage>)>& arrived);
  void resume(RegionId region) noexcept;
  void undo_refill(RegionId region) noexcept;

  [[nodiscard]] bool has_spilled() const;
  /// Swaps host pages for device pages while there are any, through `buffer`, a large page of host memory. Returns the
  /// bytes left on the host. If the driver keeps failing in mid-swap, the next call finishes that swap.
  Bytes unspill(Address buffer);

 private:
  void rescue_stranded();

  HeapState* heap_;
  std::unique_lock<StateLock> lock_;
  std::vector<std::set<RegionId>::node_type> prepared_;
};

}  // namespace pagewell
