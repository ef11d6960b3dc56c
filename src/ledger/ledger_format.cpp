#include "ledger/ledger_format.h"

#include <algorithm>
#include <bit>

#include "base/checksum.h"

namespace pagewell::ledger::format {
namespace {

/// The fields of a claim that a bid may raise. There is no bid if `group` is zero.
struct StoredBid {
  std::uint64_t group = 0;
  Bytes cap{};
  Bytes reserved{};
  Bytes held{};
  Bytes lent{};
  Bytes floor{};
};

struct StoredEntry {
  std::uint64_t checksum = 0;  // Of all that follows it.
  std::uint64_t sequence = 0;
  Claim claim;
  StoredBid bid;
};
static_assert(std::has_unique_object_representations_v<StoredEntry> && sizeof(StoredEntry) == entry_size);

struct StoredTally {
  std::uint64_t checksum = 0;  // Of all that follows it.
  std::uint64_t sequence = 0;
  Tally tally;
};
static_assert(std::has_unique_object_representations_v<StoredTally> && sizeof(StoredTally) == tally_size);

/// After it come the process's three texts, the orphans, the libraries and the tags.
struct UsageHead {
  std::uint64_t checksum;  // Of all that follows it.
  std::uint64_t sequence;
  std::uint64_t process;
  std::uint64_t size;  // With all that comes after it.
  Bytes live;
  Bytes idle;
  Bytes spilled;
  Bytes peak_live;
  Bytes peak_held;
  Bytes peak_spilled;
  Bytes paged_out;
  std::uint32_t activity;
  std::uint32_t takes_turns;
  std::uint32_t uid;
  std::uint32_t rank;
  std::uint64_t orphans;    // How many.
  std::uint64_t libraries;  // Likewise. Tags fill the rest.
};

constexpr std::uint32_t unknown_number = ~std::uint32_t{0};

std::optional<std::uint32_t> if_known(std::uint32_t number) {
  return number != unknown_number ? std::optional{number} : std::nullopt;
}

struct TagFigures {
  Bytes live;
  Bytes held;
  Bytes paused;
};

void append(std::vector<std::byte>& to, Data bytes) { std::ranges::copy(bytes, std::back_inserter(to)); }

std::size_t stored_size(std::string_view text) { return sizeof(std::uint64_t) + text.size(); }

void append_text(std::vector<std::byte>& to, std::string_view text) {
  append(to, bytes_of(std::uint64_t{text.size()}));
  append(to, std::as_bytes(std::span{text}));
}

/// Takes up to `size` bytes off the front of `rest`. Another process wrote the sizes, so they may be anything.
Data take_bytes(Data& rest, std::size_t size) {
  const Data taken = rest.first(std::min(size, rest.size()));
  rest = rest.subspan(taken.size());
  return taken;
}

template <class Value>
Value take_value(Data& rest) {
  return value_in<Value>(take_bytes(rest, sizeof(Value)));
}

std::string take_text(Data& rest) {
  const Data text = take_bytes(rest, take_value<std::uint64_t>(rest));
  return {reinterpret_cast<const char*>(text.data()), text.size()};
}

/// Appends the largest libraries that fit in `most` bytes, and returns how many.
std::size_t append_libraries(std::vector<std::byte>& to, const Usage& usage, std::size_t most) {
  std::vector<std::pair<std::string, Bytes>> libraries{usage.libraries.begin(), usage.libraries.end()};
  std::ranges::sort(libraries, std::greater{}, [](const auto& library) { return library.second; });
  const std::size_t end = to.size() + most;
  std::size_t count = 0;
  for (const auto& [name, size] : libraries) {
    if (to.size() + stored_size(name) + sizeof size > end) break;
    append_text(to, name);
    append(to, bytes_of(size));
    ++count;
  }
  return count;
}

/// Appends the largest tags, for as long as `to` stays within `most` bytes.
void append_tags(std::vector<std::byte>& to, const Usage& usage, std::size_t most) {
  std::vector<std::pair<std::string, RegionStats>> tags{usage.tags.begin(), usage.tags.end()};
  std::ranges::sort(tags, std::greater{},
                    [](const auto& tag) { return tag.second.held_bytes + tag.second.paused_bytes; });
  for (const auto& [tag, stats] : tags) {
    if (to.size() + stored_size(tag) + sizeof(TagFigures) > most) break;
    append_text(to, tag);
    append(to, bytes_of(TagFigures{stats.live_bytes, stats.held_bytes, stats.paused_bytes}));
  }
}

}  // namespace

std::array<std::byte, entry_size> encode(const Entry& entry, std::uint64_t sequence) {
  StoredEntry stored{.sequence = sequence, .claim = entry.claim, .bid = {}};
  if (const auto& bid = entry.bid) stored.bid = {bid->group, bid->cap, bid->reserved, bid->held, bid->lent, bid->floor};
  stored.checksum = checksum(bytes_of(stored));
  return std::bit_cast<std::array<std::byte, entry_size>>(stored);
}

std::optional<Copy<Entry>> decode_entry(Data bytes) {
  const auto stored = value_in<StoredEntry>(bytes);
  if (stored.checksum != checksum(bytes_of(stored))) return {};
  Entry entry{.claim = stored.claim, .bid = {}};
  if (stored.bid.group != 0) {
    Claim& bid = entry.bid.emplace(stored.claim);
    bid.group = stored.bid.group;
    bid.cap = stored.bid.cap;
    bid.reserved = stored.bid.reserved;
    bid.held = stored.bid.held;
    bid.lent = stored.bid.lent;
    bid.floor = stored.bid.floor;
  }
  return Copy<Entry>{stored.sequence, entry};
}

std::array<std::byte, tally_size> encode(const Tally& tally, std::uint64_t sequence) {
  StoredTally stored{.sequence = sequence, .tally = tally};
  stored.checksum = checksum(bytes_of(stored));
  return std::bit_cast<std::array<std::byte, tally_size>>(stored);
}

std::optional<Copy<Tally>> decode_tally(Data bytes) {
  const auto stored = value_in<StoredTally>(bytes);
  if (stored.checksum != checksum(bytes_of(stored))) return {};
  return Copy<Tally>{stored.sequence, stored.tally};
}

std::vector<std::byte> encode(const Usage& usage, std::uint64_t process, std::uint64_t sequence, std::size_t most) {
  std::vector<std::byte> bytes(sizeof(UsageHead));
  for (const std::string* text : {&usage.info.name, &usage.info.slurm_job, &usage.info.pod}) append_text(bytes, *text);
  const std::size_t orphans = std::min(usage.orphans.size(), most / 2 / sizeof(OrphanedRange));
  append(bytes, std::as_bytes(std::span{usage.orphans}.first(orphans)));
  const std::size_t libraries = append_libraries(bytes, usage, most / 16);
  append_tags(bytes, usage, most);
  const UsageHead head{.checksum = 0,
                       .sequence = sequence,
                       .process = process,
                       .size = bytes.size(),
                       .live = usage.live,
                       .idle = usage.idle,
                       .spilled = usage.spilled,
                       .peak_live = usage.peak_live,
                       .peak_held = usage.peak_held,
                       .peak_spilled = usage.peak_spilled,
                       .paged_out = usage.paged_out,
                       .activity = raw(usage.activity),
                       .takes_turns = usage.takes_turns ? 1U : 0U,
                       .uid = usage.info.uid.value_or(unknown_number),
                       .rank = usage.info.rank.value_or(unknown_number),
                       .orphans = orphans,
                       .libraries = libraries};
  std::ranges::copy(bytes_of(head), bytes.begin());
  std::ranges::copy(bytes_of(checksum(bytes)), bytes.begin());
  return bytes;
}

std::optional<Copy<Usage>> decode_usage(Data bytes, std::uint64_t process) {
  const auto head = value_in<UsageHead>(bytes);
  if (head.process != process || head.size < sizeof head || head.size > bytes.size()) return {};
  const Data whole = bytes.first(head.size);
  if (head.checksum != checksum(whole)) return {};
  Usage usage{
      .live = head.live,
      .idle = head.idle,
      .spilled = head.spilled,
      .tags = {},
      .peak_live = head.peak_live,
      .peak_held = head.peak_held,
      .peak_spilled = head.peak_spilled,
      .paged_out = head.paged_out,
      .activity = head.activity < activity_names.size() ? static_cast<Activity>(head.activity) : Activity::unknown,
      .takes_turns = head.takes_turns != 0,
      .info = {.uid = if_known(head.uid), .rank = if_known(head.rank)}};
  Data rest = whole.subspan(sizeof head);
  for (std::string* text : {&usage.info.name, &usage.info.slurm_job, &usage.info.pod}) *text = take_text(rest);
  while (usage.orphans.size() < head.orphans && !rest.empty()) usage.orphans.push_back(take_value<OrphanedRange>(rest));
  for (std::uint64_t count = 0; count < head.libraries && !rest.empty(); ++count) {
    Bytes& size = usage.libraries[take_text(rest)];
    size = take_value<Bytes>(rest);
  }
  while (!rest.empty()) {
    RegionStats& stats = usage.tags[take_text(rest)];
    const auto figures = take_value<TagFigures>(rest);
    stats = {.live_bytes = figures.live, .held_bytes = figures.held, .paused_bytes = figures.paused};
  }
  return Copy<Usage>{head.sequence, std::move(usage)};
}

}  // namespace pagewell::ledger::format
