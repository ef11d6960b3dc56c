#include "ledger/ledger_file.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <thread>

#include "base/error.h"
#include "base/mix.h"
#include "base/text.h"

namespace pagewell::ledger {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view prefix = "ledger-";

/// Every version must keep the first two fields, and the turn's lock.
struct Header {
  std::array<char, 8> magic{'p', 'a', 'g', 'e', 'w', 'e', 'l', 'l'};
  std::uint64_t version = layout_version;
  std::uint32_t slots = 0;  // None past these is in use.
  std::uint32_t check = ~slots;
};

struct Slot {
  std::uint64_t checksum = 0;
  Claim claim;
};
static_assert(std::has_unique_object_representations_v<Slot> && sizeof(Slot) == 176, "Raise `layout_version`.");

struct UsageHead {
  std::uint64_t checksum;  // Of all that follows it.
  std::uint64_t process;
  std::uint64_t size;  // With the tags.
  Bytes live;
  Bytes idle;
  Bytes spilled;
};

struct TagHead {
  RegionStats stats;
  std::uint64_t length;  // Of the tag, which follows.
};

constexpr std::size_t usage_size = raw(64_KiB);
constexpr std::size_t slot_offset(std::size_t slot) { return sizeof(Header) + slot * sizeof(Slot); }
constexpr std::size_t usage_offset(std::size_t slot) { return slot_offset(most_processes) + slot * usage_size; }

// The bytes that are locked. They have nothing to do with the contents.
constexpr std::size_t turn_lock = 0;
constexpr std::size_t slot_locks = 2;  // Not 1: the kernel merges adjacent locks.
constexpr std::size_t bell_locks = slot_locks + most_processes + 1;

template <class Value>
std::span<const std::byte> bytes_of(const Value& value) {
  return std::as_bytes(std::span{&value, 1});
}

template <class Value>
Value value_in(std::span<const std::byte> bytes) {
  Value value{};
  std::memcpy(static_cast<void*>(&value), bytes.data(), std::min(sizeof value, bytes.size()));
  return value;
}

std::uint64_t checksum(std::span<const std::byte> bytes) {
  std::uint64_t sum = 1;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof sum)
    sum = mix(sum + value_in<std::uint64_t>(bytes.subspan(at)));
  return sum;
}

void append(std::vector<std::byte>& to, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, std::back_inserter(to));
}

std::map<std::string, RegionStats> tags_in(std::span<const std::byte> bytes) {
  std::map<std::string, RegionStats> tags;
  while (bytes.size() >= sizeof(TagHead)) {
    const auto head = value_in<TagHead>(bytes);
    bytes = bytes.subspan(sizeof head);
    if (head.length > bytes.size()) break;
    tags[{reinterpret_cast<const char*>(bytes.data()), head.length}] = head.stats;
    bytes = bytes.subspan(head.length);
  }
  return tags;
}

}  // namespace

LedgerFile::LedgerFile(const std::string& folder, const std::string& uuid, Access access)
    : file_{folder, concat(prefix, file_name_for(uuid)), access}, access_{access} {}

std::vector<std::string> LedgerFile::uuids(const std::string& folder) {
  std::vector<std::string> found;
  std::error_code failure;
  for (const auto& entry : std::filesystem::directory_iterator{folder, failure}) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix)) found.push_back(name.substr(prefix.size()));
  }
  if (failure && failure != std::errc::no_such_file_or_directory) {
    throw Error{Code::storage, concat("cannot list the state folder ", in_quotes(folder), ": ", failure.message(),
                                      ". Run as its owner, or set PAGEWELL_STATE_DIR.")};
  }
  std::ranges::sort(found);
  return found;
}

void LedgerFile::begin_turn(Clock::duration patience) const {
  if (file_.lock(turn_lock, access_, Clock::now() + patience)) return;
  throw Error{Code::timed_out, "another process keeps the ledger ", in_quotes(file_.path()),
              " locked. It has probably been stopped: continue it or end it."};
}

void LedgerFile::end_turn() const noexcept { file_.unlock(turn_lock); }

void LedgerFile::damaged(const std::string& how) const {
  throw Error{Code::damaged, concat("the ledger ", in_quotes(file_.path()), " is damaged: ", how,
                                    ". Delete it, and the processes that are running will enter a new one.")};
}

std::vector<Claim> LedgerFile::claims(std::size_t mine) const {
  const std::vector<std::size_t> locks = file_.locked(slot_locks, most_processes);
  Header header;
  const std::size_t size = file_.read(0, std::as_writable_bytes(std::span{&header, 1}));
  if (size == 0 && locks.empty() && mine == most_processes) return {};

  if (size < offsetof(Header, slots) || header.magic != Header{}.magic) damaged("it does not begin as a ledger does");
  if (header.version != layout_version) {
    throw Error{Code::damaged,
                concat("the ledger ", in_quotes(file_.path()), " has layout version ", header.version,
                       ", and this pagewell reads version ", layout_version,
                       ". Run one release of pagewell on the device, and delete the file once the other has stopped.")};
  }
  if (header.check != ~header.slots || header.slots > most_processes ||
      (!locks.empty() && locks.back() >= slot_locks + header.slots)) {
    damaged("its count of entries is wrong");
  }
  std::vector<Slot> slots(header.slots);
  file_.read(slot_offset(0), std::as_writable_bytes(std::span{slots}));
  std::vector<Claim> claims;
  for (std::size_t number = 0; number < slots.size(); ++number) {
    const auto& [sum, claim] = slots[number];
    const bool sound = sum == checksum(bytes_of(claim)) && claim.slot == number;
    if (std::ranges::binary_search(locks, slot_locks + number)) {
      if (!sound) damaged(concat("entry ", number, " fails its checksum"));
      claims.push_back(claim);
    } else if (sound && claim.lent != 0_B && number != mine) {
      claims.push_back({.group = claim.group, .slot = number, .lent = claim.lent});
    }
  }
  return claims;
}

void LedgerFile::take_slot(Claim& claim, std::span<const Claim> others) {
  std::size_t slot = 0;
  for (const Claim& other : others) slot += other.slot == slot ? 1 : 0;
  if (slot == most_processes) {
    throw Error{Code::unavailable, concat("the ledger ", in_quotes(file_.path()), " is full, with ", most_processes,
                                          " processes. End some, or give the rest another PAGEWELL_STATE_DIR.")};
  }
  const std::size_t last = others.empty() ? slot : std::max<std::size_t>(slot, others.back().slot);
  file_.write(0, bytes_of(Header{.slots = static_cast<std::uint32_t>(last + 1)}));
  file_.write(usage_offset(slot), bytes_of(UsageHead{}));
  claim.slot = slot;
  write(claim);
  file_.lock(slot_locks + slot, Access::write);  // Last, so that a failure leaves no locked slot without a claim.
}

void LedgerFile::write(const Claim& claim) const {
  file_.write(slot_offset(claim.slot), bytes_of(Slot{.checksum = checksum(bytes_of(claim)), .claim = claim}));
}

void LedgerFile::write(const Claim& claim, const Usage& usage) const {
  std::vector<std::pair<std::string, RegionStats>> tags{usage.tags.begin(), usage.tags.end()};
  std::ranges::sort(tags, std::greater{},
                    [](const auto& tag) { return tag.second.held_bytes + tag.second.paused_bytes; });
  std::vector<std::byte> bytes(sizeof(UsageHead));
  for (const auto& [tag, stats] : tags) {
    if (bytes.size() + sizeof(TagHead) + tag.size() > usage_size) break;
    append(bytes, bytes_of(TagHead{.stats = stats, .length = tag.size()}));
    append(bytes, std::as_bytes(std::span{tag}));
  }
  UsageHead head{.checksum = 0,
                 .process = claim.process,
                 .size = bytes.size(),
                 .live = usage.live,
                 .idle = usage.idle,
                 .spilled = usage.spilled};
  std::ranges::copy(bytes_of(head), bytes.begin());
  head.checksum = checksum(std::span{bytes}.subspan(sizeof head.checksum));
  std::ranges::copy(bytes_of(head), bytes.begin());
  file_.write(usage_offset(claim.slot), bytes);
}

Usage LedgerFile::usage(const Claim& claim) const {
  // The owner writes this out of turn, so a reading may be torn.
  std::vector<std::byte> bytes(usage_size);
  for (const auto deadline = Clock::now() + 2s; Clock::now() < deadline; std::this_thread::sleep_for(1ms)) {
    const std::span found = std::span{bytes}.first(file_.read(usage_offset(claim.slot), bytes));
    const auto head = value_in<UsageHead>(found);
    if (head.process != claim.process) return {};
    if (head.size < sizeof head || head.size > found.size()) continue;
    const std::span whole = found.first(head.size);
    if (head.checksum != checksum(whole.subspan(sizeof head.checksum))) continue;
    return {.live = head.live, .idle = head.idle, .spilled = head.spilled, .tags = tags_in(whole.subspan(sizeof head))};
  }
  damaged(concat("the figures of pid ", claim.pid, " fail their checksum"));
}

void LedgerFile::ring(const Claim& claim) const { file_.lock(bell_locks + claim.slot, Access::read); }
void LedgerFile::hush() const noexcept { file_.unlock(bell_locks, most_processes); }
bool LedgerFile::rung(const Claim& claim) const { return !file_.locked(bell_locks + claim.slot, 1).empty(); }

}  // namespace pagewell::ledger
