#include "move/swap.h"

#include <algorithm>

#include "base/host_memory.h"
#include "base/random.h"
#include "move/janitor.h"

namespace pagewell {

Swap::Swap(Driver& driver, Captures& captures)
    : seed_{random_number()},
      host_{driver, make_memory_store(driver, captures), seed_},
      disk_{driver, make_disk_store(driver, [this] { return folder_; }, Heirs::none), seed_} {}

/// The janitor's chores refer to the driver, which goes next.
Swap::~Swap() {
  drop_all_but({});
  janitor::settle();
}

Fingerprint Swap::of_zeroes(Bytes size) {
  if (const auto known = zeroes_.find(size); known != zeroes_.end()) return known->second;
  const std::vector<std::byte> piece(raw(std::min(size, 64_KiB)));
  Fingerprint sum;
  for (std::uint64_t at = 0; at < raw(size); at += piece.size()) {
    sum += fingerprint_of(piece, seed_ + at / Fingerprint::word_size * Fingerprint::word_step);
  }
  return zeroes_[size] = sum;
}

bool Swap::covers(const LivePage& page, Fingerprint contents, const SwapPlace& place) {
  if (disk_.is_current(page.id, contents)) return true;
  if (place.keep == Keep::host && host_.is_current(page.id, contents)) return true;
  if (contents != of_zeroes(page.range.size)) return false;
  drop(page.id);
  return true;
}

/// Pinned memory cannot be reclaimed, so an eighth is left for what the programs themselves will need.
bool Swap::host_has_room(std::span<const LivePage> pages, const SwapPlace& place) const {
  Bytes growth{};
  for (const LivePage& page : pages) growth += host_.has(page.id) ? 0_B : page.range.size;
  if (growth == 0_B) return true;
  const DeviceMemory memory = host_memory();
  return host_.size() + growth <= place.host_limit && growth + memory.total / 8 <= memory.free;
}

void Swap::save(std::span<const LivePage> pages, std::span<const Fingerprint> contents, const SwapPlace& place,
                const std::function<void()>& meanwhile) {
  const auto save_in = [&](Backup& chosen, Backup& other) {
    for (const LivePage& page : pages) other.drop(page.id);
    chosen.write(pages, contents, meanwhile);
  };
  try {
    if (place.keep == Keep::host && host_has_room(pages, place)) return save_in(host_, disk_);
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
  }
  folder_ = place.folder;
  save_in(disk_, host_);
}

void Swap::start_restoring(std::span<const LivePage> pages) {
  std::vector<LivePage> on_disk;
  std::vector<LivePage> others;
  for (const LivePage& page : pages) (disk_.has(page.id) ? on_disk : others).push_back(page);
  host_.start_restoring(others);
  disk_.start_restoring(on_disk);
  disk_.finish_restoring();
}

void Swap::abandon_restoring() noexcept {
  host_.abandon_restoring();
  disk_.abandon_restoring();
}

void Swap::drop(SlotId slot) noexcept {
  host_.drop(slot);
  disk_.drop(slot);
}

void Swap::drop_all_but(std::span<const SlotId> slots) noexcept {
  const auto unwanted = [&](SlotId slot) { return !std::ranges::binary_search(slots, slot); };
  host_.drop_if(unwanted);
  disk_.drop_if(unwanted);
}

}  // namespace pagewell
