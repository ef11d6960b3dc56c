// The bytes of a ledger file. Any change here needs a new `layout_version`.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "ledger/reading.h"
#include "pages/counters.h"

namespace pagewell::ledger {

inline constexpr std::uint64_t layout_version = 4;
inline constexpr std::size_t most_processes = 1024;

namespace format {

using Data = std::span<const std::byte>;

struct Header {
  std::array<char, 8> magic{'p', 'a', 'g', 'e', 'w', 'e', 'l', 'l'};
  std::uint64_t version = layout_version;

  friend bool operator==(const Header&, const Header&) = default;
};

inline constexpr std::size_t file_page = 4096;
inline constexpr std::size_t entry_size = 256;
inline constexpr std::size_t slot_size = 2 * entry_size;
inline constexpr std::size_t usage_size = raw(64_KiB);  // Of one copy, with what comes before it.
inline constexpr std::size_t tally_size = 168;          // Of one copy.

/// A byte for each slot, set when it is first used. A count would have many writers, and a late one could lower it.
constexpr std::size_t mark_offset(std::size_t slot) { return sizeof(Header) + slot; }
constexpr std::size_t slot_offset(std::size_t slot) { return (3 + slot) * slot_size; }
static_assert(mark_offset(most_processes) <= slot_offset(0));

constexpr std::size_t area_offset(std::size_t slot) { return raw(1_MiB) + slot * 2 * usage_size; }
constexpr std::size_t request_offset(std::size_t slot) { return area_offset(slot); }
constexpr std::size_t heartbeat_offset(std::size_t slot) { return area_offset(slot) + sizeof(std::uint64_t); }
/// Its two copies are side by side, and outlast the slot's owner.
constexpr std::size_t tally_offset(std::size_t slot) { return area_offset(slot) + 2 * sizeof(std::uint64_t); }
inline constexpr std::size_t before_usage = tally_offset(0) - area_offset(0) + 2 * tally_size;
constexpr std::size_t usage_offset(std::size_t slot, std::uint64_t sequence) {
  return area_offset(slot) + sequence % 2 * usage_size + before_usage;
}
static_assert(slot_offset(most_processes) <= area_offset(0));

// The bytes that are locked. They have nothing to do with the contents. A process holds its slot's `owner` lock before
// it writes there, and the `living` lock only once the entry is its own.
inline constexpr std::size_t restriction_lock = 0;  // Shared by all that `restricts_others`.
constexpr std::size_t owner_lock(std::size_t slot) { return 2 + slot; }
constexpr std::size_t living_lock(std::size_t slot) { return owner_lock(most_processes) + 1 + slot; }

template <class Value>
Data bytes_of(const Value& value) {
  return std::as_bytes(std::span{&value, 1});
}

/// What `bytes` lacks keeps its default.
template <class Value>
Value value_in(Data bytes) {
  Value value{};
  if (!bytes.empty()) std::memcpy(static_cast<void*>(&value), bytes.data(), std::min(sizeof value, bytes.size()));
  return value;
}

/// One of a record's two copies. The one with the higher sequence number is the newer.
template <class Value>
struct Copy {
  std::uint64_t sequence = 0;
  Value value;
};

std::array<std::byte, entry_size> encode(const Entry& entry, std::uint64_t sequence);
/// Empty if it is blank, half written or damaged.
std::optional<Copy<Entry>> decode_entry(Data bytes);

/// What has been counted in one slot.
struct Tally {
  std::uint64_t process = 0;  // The last to count anything.
  Counters own{};             // By that process.
  Counters all{};             // By it and by every earlier owner of the slot.
};

std::array<std::byte, tally_size> encode(const Tally& tally, std::uint64_t sequence);
/// Empty if it is blank, half written or damaged.
std::optional<Copy<Tally>> decode_tally(Data bytes);

/// It leaves out the smallest tags and libraries to stay within `most` bytes.
std::vector<std::byte> encode(const Usage& usage, std::uint64_t process, std::uint64_t sequence, std::size_t most);
/// Empty if it is another process's, half written or damaged.
std::optional<Copy<Usage>> decode_usage(Data bytes, std::uint64_t process);

template <class Value>
std::optional<Copy<Value>> newer(std::optional<Copy<Value>> one, std::optional<Copy<Value>> other) {
  return !other || (one && one->sequence > other->sequence) ? std::move(one) : std::move(other);
}

}  // namespace format
}  // namespace pagewell::ledger
