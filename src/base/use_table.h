// When each stretch of addresses was last named by a call that queues work. The gate writes it and the heap reads it.
//
// It is a hint: threads may overwrite each other's notes, stretches may displace each other, and any word that looks
// like an address counts as one. So it never decides what is safe.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <vector>

#include "base/mix.h"
#include "base/units.h"

namespace pagewell {

class UseTable {
 public:
  /// Counts calls. Zero is before the first.
  using Time = std::uint64_t;

  struct Use {
    Time last = 0;
    Time previous = 0;
    Time period = 0;  // The longest gap between its last 8 to 16 uses.
  };

  /// Both are powers of two.
  explicit UseTable(Bytes stretch = 2_MiB, std::size_t entries = 131'072)
      : shift_{static_cast<unsigned>(std::countr_zero(raw(stretch)))}, entries_(entries) {}

  [[nodiscard]] Time now() const { return now_; }
  /// Comes before each call's notes.
  void begin_call() { now_ = now_ + 1; }
  /// The latest call is of a kernel that works on tiles in shared memory, as matrix products and attention do.
  void note_tiled() { last_tiled_ = now(); }
  [[nodiscard]] bool is_tiled(Time call) const { return last_tiled_ == call; }

  /// Returns whether the address is watched.
  bool note(Address address) {
    Entry& entry = claim(raw(address) >> shift_);
    const Time now = now_;
    if (const Time last = entry.last; last != now) {
      entry.last = now;
      if (last != 0 && last < now) note_gap(entry, static_cast<std::uint32_t>(std::min<Time>(now - last, ~0U)));
    }
    return entry.watched;
  }

  /// The latest use of any part of a block, since a kernel that is given one address may use all of it.
  [[nodiscard]] Use use_of(Range block) const {
    Use use;
    for (std::uint64_t stretch = raw(block.start) >> shift_; stretch < end_of(block); ++stretch) {
      const Entry& entry = entries_[index_of(stretch)];
      if (const Time last = entry.last; entry.stretch == stretch && last > use.last) {
        const Time gap = entry.gap;
        use = {.last = last,
               .previous = gap == 0 || gap > last ? 0 : last - gap,
               .period = std::max<std::uint32_t>(entry.longest, entry.longest_before)};
      }
    }
    return use;
  }

  void set_watched(Range block, bool watched) {
    for (std::uint64_t stretch = raw(block.start) >> shift_; stretch < end_of(block); ++stretch) {
      if (watched || entries_[index_of(stretch)].stretch == stretch) claim(stretch).watched = watched;
    }
  }

 private:
  template <class Value>
  class Relaxed {
   public:
    // NOLINTNEXTLINE(google-explicit-constructor): it stands for its value.
    operator Value() const { return value_.load(std::memory_order_relaxed); }
    Relaxed& operator=(Value value) {
      value_.store(value, std::memory_order_relaxed);
      return *this;
    }

   private:
    std::atomic<Value> value_{};
  };

  struct Entry {
    Relaxed<std::uint64_t> stretch;
    Relaxed<Time> last;
    Relaxed<std::uint32_t> gap;
    Relaxed<std::uint32_t> longest;         // Of the gaps in this round of eight,
    Relaxed<std::uint32_t> longest_before;  // and in the one before.
    Relaxed<std::uint8_t> gaps;
    Relaxed<bool> watched;
  };

  /// Neighbouring stretches have neighbouring entries, so that reading a block's is quick.
  [[nodiscard]] std::size_t index_of(std::uint64_t stretch) const {
    return (stretch + mix(stretch & ~(entries_.size() - 1))) & (entries_.size() - 1);
  }

  /// A block's last stretch is left to the block that starts there.
  [[nodiscard]] std::uint64_t end_of(Range block) const {
    return std::max(raw(block.end()) >> shift_, (raw(block.start) >> shift_) + 1);
  }

  Entry& claim(std::uint64_t stretch) {
    Entry& entry = entries_[index_of(stretch)];
    if (entry.stretch != stretch) {
      entry.stretch = stretch;
      entry.last = 0;
      for (auto* gap : {&entry.gap, &entry.longest, &entry.longest_before}) *gap = 0;
      entry.watched = false;
    }
    return entry;
  }

  static void note_gap(Entry& entry, std::uint32_t gap) {
    entry.gap = gap;
    entry.gaps = static_cast<std::uint8_t>((entry.gaps + 1) % 8);
    if (entry.gaps == 0) {
      entry.longest_before = std::uint32_t{entry.longest};
      entry.longest = 0;
    }
    entry.longest = std::max<std::uint32_t>(entry.longest, gap);
  }

  Relaxed<Time> now_;
  Relaxed<Time> last_tiled_;
  unsigned shift_;
  std::vector<Entry> entries_;
};

}  // namespace pagewell
