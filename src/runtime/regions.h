// Tags, and pausing and resuming the regions that carry them, on every device at once.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "heap/heap.h"
#include "move/discard.h"
#include "runtime/small_blocks.h"
#include "runtime/tag_table.h"

namespace pagewell {

enum class Urgency : std::uint8_t;

struct TagStats {
  bool paused = false;
  Bytes live_bytes{};  // Paused blocks too.
  Bytes held_bytes{};
  Bytes paused_bytes{};
  Bytes backup_bytes{};  // In host memory or on disk.
};

/// What a pause gives up of a tag. Null for no more than its regions always do.
using DiscardOf = std::function<const Discard*(const std::string& tag)>;

/// Any thread may call any method. Its locks come before the heaps', and only a pause or resume waits for another.
class Regions {
 public:
  /// `heaps` lists the open ones, always in the same order. They outlive this object.
  explicit Regions(std::function<std::vector<Heap*>()> heaps);
  Regions(const Regions&) = delete;
  Regions& operator=(const Regions&) = delete;

  /// The region with these settings, which is created if need be. Its tag may end once the caller lets go.
  HeldRegion enter(const RegionSettings& settings);
  /// The same, for a tag that lasts as long as this object.
  const Region& define(const RegionSettings& settings);
  /// Those that have not ended.
  [[nodiscard]] std::vector<std::string> tags() const;
  [[nodiscard]] bool has_ended(const std::string& tag) const;
  /// Whether a block that a region would discard goes to its sibling `for_small_blocks`.
  bool saves_block_of(Bytes size) {
    return small_blocks_.admit(size, [this] { return small_block_bytes(); });
  }

  // No tags means all that can be paused. Both are all or nothing, and skip tags that have ended or are already as
  // asked. `retain` overrides the regions' own setting. `checkpoint` is as in `Mover::move`.

  void pause(std::span<const std::string> tags, std::optional<bool> retain = std::nullopt,
             const std::function<void()>& checkpoint = {}, const DiscardOf& discard_of = {});
  void resume(std::span<const std::string> tags, std::optional<bool> retain = std::nullopt,
              const std::function<void()>& checkpoint = {});

  /// Brings back the paused blocks of `heap` that cover these addresses, with one warning for each tag.
  void touch(Heap& heap, std::span<const Address> addresses, Urgency urgency);
  [[nodiscard]] bool any() const;

  /// What `resume` would need of the device of `heap`.
  Bytes room_to_resume(Heap& heap, std::span<const std::string> tags);
  using PauseHook = void (*)(std::span<const RegionId> regions);
  /// `hook` runs first in every pause, with no lock held, so that leases that are about to end can.
  void before_pause(PauseHook hook) { before_pause_ = hook; }

  /// Drops the backups of regions that are not paused, and returns once their memory is back. Not during a capture.
  void drop_retained();
  /// For later backup files. Empty: PAGEWELL_BACKUP_DIR, else TMPDIR, else /var/tmp.
  void set_backup_folder(std::string folder);
  [[nodiscard]] std::string backup_folder() const PAGEWELL_EXCLUDES(mutex_);

  /// Every tag that has not ended, with its figures on `heap`, which may be null.
  [[nodiscard]] std::map<std::string, TagStats> stats(Heap* heap) const;
  /// The region that has `address`, or null.
  [[nodiscard]] HeldRegion region_at(Heap& heap, Address address) const;
  /// The saved bytes of `range`, if they are in host memory. The program may write to them.
  std::optional<HostView> view_backup(Heap& heap, Range range);

  /// Holds every other call off, as `fork` needs.
  void lock() PAGEWELL_UNCHECKED {
    moving_.lock();
    mutex_.lock();
  }
  void unlock() PAGEWELL_UNCHECKED {
    mutex_.unlock();
    moving_.unlock();
  }

 private:
  void move(bool pausing, std::span<const std::string> tags, std::optional<bool> retain,
            const std::function<void()>& checkpoint, const DiscardOf& discard_of = {}) PAGEWELL_EXCLUDES(mutex_);
  /// Those of the tags' regions that are `paused`, or else those that have something to pause.
  std::vector<HeldRegion> select(std::span<const std::string> tags, bool paused) const PAGEWELL_EXCLUDES(mutex_);
  void end_empty_tags() const PAGEWELL_REQUIRES(mutex_);
  void forget_leftovers() PAGEWELL_REQUIRES(moving_) PAGEWELL_EXCLUDES(mutex_);
  [[nodiscard]] Bytes small_block_bytes() const PAGEWELL_EXCLUDES(mutex_);

  std::function<std::vector<Heap*>()> heaps_;
  SmallBlocks small_blocks_;
  std::atomic<PauseHook> before_pause_{nullptr};
  Mutex moving_;         // It is held for a whole pause or resume, and comes first.
  mutable Mutex mutex_;  // It is held only to read or change the rest.
  // Nothing reports a region's last free, so the calls that would walk the empty tags end them first.
  mutable TagTable table_ PAGEWELL_GUARDED_BY(mutex_);
  mutable std::size_t tags_for_next_check_ PAGEWELL_GUARDED_BY(mutex_) = 0;
  std::string backup_folder_ PAGEWELL_GUARDED_BY(mutex_);
};

}  // namespace pagewell
