// A device that holds its user to driver.h, and to the order of streams.
//
// Every page has a *physical* range of its own, never reused. Contents and uses are kept by physical byte, so they
// follow a page through all its mappings.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "driver/driver.h"
#include "place/types.h"
#include "support/fake_machine.h"
#include "support/range_map.h"

namespace pagewell::testing {

/// The data that one write put in a range: these eight bytes, over and over. Copies keep only whole ones.
enum class Tag : std::uint64_t {};

inline constexpr Capabilities tiny_capabilities{.alignment = 64_B,
                                                .small_page = 1_KiB,
                                                .large_page = 4_KiB,
                                                .largest_reservation = 1_GiB,
                                                .aliasing = true,
                                                .asynchronous = true,
                                                .overcommits = false};

/// The smallest pages that a backup can hold, since it deals in the system's own.
inline constexpr Capabilities pausable_capabilities = [] {
  Capabilities capabilities = tiny_capabilities;
  capabilities.small_page = 4_KiB;
  capabilities.large_page = 16_KiB;
  capabilities.host_pages = true;
  return capabilities;
}();

constexpr Capabilities without_aliasing(Capabilities capabilities) {
  capabilities.aliasing = capabilities.host_pages = false;
  return capabilities;
}

/// Outlives its drivers and sources, so that a test can see what a heap left behind.
class FakeDevice {
 public:
  struct Usage {
    Bytes page_bytes{};
    Bytes unmapped_bytes{};  // The pages among them that have no mapping.
    Bytes host_bytes{};      // Pages in host memory, which nothing else here counts.
    Bytes mapped_host_bytes{};
    Bytes source_bytes{};
    Bytes address_bytes{};
    std::size_t pieces = 0;  // Pages, and segments from sources.
    std::size_t mappings = 0;
    std::size_t reservations = 0;
    std::size_t events = 0;
    std::size_t pins = 0;
    std::size_t queued_copies = 0;

    friend bool operator==(const Usage&, const Usage&) = default;
  };

  FakeDevice(FakeMachine& machine, int index, Capabilities capabilities, Bytes total)
      : machine_{machine}, index_{index}, capabilities_{capabilities}, total_{total} {}

  std::unique_ptr<Driver> open_driver();
  /// Another allocator of the same device's memory.
  std::shared_ptr<SegmentSource> open_source();

  /// Queues work that overwrites `range`. Every earlier use of those bytes must be ordered before it.
  Clock write(FakeStream stream, Range range, Tag tag);
  /// Queues work that reads `range`. It must find `tag`, and be ordered after the write.
  Clock read(FakeStream stream, Range range, Tag tag);
  /// Whether all of `range` is mapped, and will hold `tag` once the queued work has finished.
  [[nodiscard]] bool holds(Range range, Tag tag) const;
  /// The physical bytes behind `range`, as far as it is mapped.
  [[nodiscard]] std::vector<Range> physical(Range range) const;
  /// How much of `range` is in pages on the host.
  [[nodiscard]] Bytes on_host(Range range) const;
  /// The page of each mapping in `range`. Segments from a source have none.
  [[nodiscard]] std::vector<MappedPage> pages_under(Range range) const;

  /// Runs `step` on another thread while the copier is next waited for.
  void during_next_copy(std::function<void()> step) {
    const std::scoped_lock lock{machine_.mutex_};
    during_next_copy_ = std::move(step);
  }
  /// Gives its drivers a safe point and a table of uses, as the gate does. With `drains`, all work finishes as the
  /// door shuts, unless it is stalled.
  void add_gate(bool drains = true) { gate_.emplace(*this, drains); }
  [[nodiscard]] bool has_gate() const { return gate_.has_value(); }
  /// Notes a use as the gate would, and returns whether the heap must be told before the work is queued.
  bool name(Address address) { return name({&address, 1}, false); }
  bool name(std::span<const Address> addresses, bool tiled);
  /// How often the door has been shut.
  [[nodiscard]] std::uint64_t stops() const { return gate_ ? gate_->stops.load() : 0; }
  [[nodiscard]] bool abandoned() const { return gate_ && gate_->abandoned; }
  /// From now on, a page is packed to one word for each run of equal ones, if it has few.
  void compress() { compresses_ = true; }
  /// Lets all queued work finish, without telling the host.
  void finish_all();
  [[nodiscard]] Bytes total() const { return total_; }
  [[nodiscard]] Usage usage() const;
  /// All that has been copied to the host.
  [[nodiscard]] Bytes copied_out() const;

 private:
  class FakeCopier;
  class FakeDriver;
  class FakeSource;

  struct Page {
    Range physical;
    bool on_host = false;
    int mappings = 0;
  };
  struct Mapping {
    Range physical;
    PageHandle page{};  // Zero for a segment from a source.
    std::set<int> peers;
    Clock uses;
  };
  struct Uses {
    Clock write;
    Clock all;
  };

  struct Copy {
    Range device;
    Range host;  // Empty for zeroing.
    bool to_host = false;
    Range source{};  // In place of `host`, for a copy between pages.
    bool glimpse = false;
  };
  struct Gate final : Door {
    Gate(FakeDevice& owner, bool draining)
        : device{owner},
          drains{draining},
          uses{owner.capabilities_.small_page, std::bit_ceil(owner.total_ / owner.capabilities_.small_page * 2)} {}
    bool shut() noexcept override;
    void admit(int /*calls*/) noexcept override {}
    void open() noexcept override { is_shut = abandoned.load(); }
    void abandon() noexcept override { abandoned = true; }
    [[nodiscard]] bool quiet() const noexcept override { return true; }
    [[nodiscard]] bool wanted() const noexcept override { return false; }
    bool take_used() noexcept override { return false; }

    FakeDevice& device;
    bool drains;
    UseTable uses;
    std::atomic<bool> is_shut{false};
    std::atomic<bool> abandoned{false};
    std::atomic<std::uint64_t> stops{0};
  };

  std::unique_ptr<Copier> open_copier();
  /// Their starts.
  std::vector<Address> whole_mappings(const char* call, Range range);
  [[nodiscard]] bool copying(Range range, bool or_glimpsing) const;
  [[nodiscard]] std::vector<Range> translate(Range range) const;
  [[nodiscard]] bool has_contents(Range range, Tag tag) const;
  /// Queues work through the mappings of `range`.
  Clock touch(FakeStream stream, Range range);
  Timeline::Queue& existing_queue(FakeStream stream);
  [[nodiscard]] bool has_room(Bytes size) const;
  Range take_physical(Bytes size);

  FakeMachine& machine_;
  int index_;
  Capabilities capabilities_;
  Bytes total_;

  std::map<Address, Bytes> reservations_;
  std::map<PageHandle, Page> pages_;
  std::map<Address, Mapping> mappings_;
  std::map<Event, Clock> events_;
  std::set<int> peers_;
  RangeMap<Tag> contents_;
  RangeMap<Uses> uses_;
  std::map<Address, Bytes> pins_;
  std::vector<Copy> copies_;
  std::optional<Gate> gate_;
  bool compresses_ = false;
  std::function<void()> during_next_copy_;

  Bytes page_bytes_{};
  Bytes source_bytes_{};
  Bytes copied_out_{};
  std::size_t source_segments_ = 0;
  Address next_physical_{};
  std::uint64_t next_handle_ = (static_cast<std::uint64_t>(index_) << 32U) + 1;  // No device takes another's handles.
};

}  // namespace pagewell::testing
