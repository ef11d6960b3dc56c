#include "pages/picker.h"

#include <bit>
#include <ranges>

namespace pagewell {

void Picker::await(const Need& need, Epoch epoch) {
  if (fences_->passed(epoch)) return;
  assert(need.effort == Effort::waiting);
  if (!lock_->unlocked([&] { return fences_->wait(need.caller); })) {
    throw Error{Code::out_of_memory, "a graph capture keeps it from waiting for idle pages"};
  }
}

Room Picker::room_for(const Need& need) {
  const bool device_would_agree = need.margin != 0_B || quota_->spill_limit() != 0_B;
  return need.effort != Effort::usual || device_would_agree ? quota_->room_on_device(need.margin) : quota_->room();
}

/// The page that has been idle longest, if its last use has passed. A fence costs as much as mapping several pages, so
/// one is made only when no page has, and once.
Page* Picker::take_passed(const Need& need, Tier tier, std::optional<Bytes> size, bool& advanced) {
  Page* page = idle_->oldest(tier, size);
  if (page != nullptr && !fences_->passed(page->last_use) && !std::exchange(advanced, true)) {
    lock_->unlocked([&] { fences_->advance(need.caller, need.outside_captures); });
    page = idle_->oldest(tier, size);
  }
  if (page == nullptr || !fences_->passed(page->last_use)) return nullptr;
  idle_->take(*page);
  return page;
}

void Picker::take_from_any_stream(const Need& need, Tier tier, Bytes size, std::size_t until,
                                  std::vector<Page*>& pages) {
  bool advanced = false;
  while (pages.size() < until) {
    Page* page = take_passed(need, tier, size, advanced);
    if (page == nullptr && need.effort == Effort::waiting) {
      page = idle_->oldest(tier, size);
      if (page != nullptr) idle_->take(*page);
    }
    if (page == nullptr) return;
    pages.push_back(page);
  }
}

void Picker::pick(const Need& need, Tier tier, Bytes size, std::size_t count, std::vector<Page*>& pages) {
  if (count == 0) return;
  const std::size_t wanted = pages.size() + count;
  pages.reserve(wanted);

  // The stream's own idle pages cost one mapping each, as new ones would, and need no fence.
  while (capabilities_.aliasing && need.stream != no_stream && pages.size() < wanted) {
    Page* const page = idle_->oldest_of(need.stream, tier, size);
    if (page == nullptr) break;
    idle_->take(*page);
    pages.push_back(page);
  }
  if (pages.size() == wanted) return;
  if (tier == Tier::host) {
    take_from_any_stream(need, tier, size, wanted, pages);
    if (!need.borrows) release_on_host_for(need, size * (wanted - pages.size()));
    table_->create(tier, size, wanted - pages.size(), pages, need.borrows);
    return;
  }

  // Any others cost calls again when their old place wants them back, so within the allowance it makes new ones.
  const Room room = room_for(need);
  const Bytes allowed = need.effort == Effort::usual ? excess(quota_->allowance(need.block), quota_->held()) : 0_B;
  const std::size_t new_ones = std::min<std::size_t>(std::min(allowed, room.least()) / size, wanted - pages.size());
  take_from_any_stream(need, tier, size, wanted - new_ones, pages);
  if (const std::size_t missing = wanted - pages.size(); missing != 0) {
    release_for(need, size * missing, room);
    table_->create(tier, size, missing, pages);
  }
}

/// Idle host pages of the other sizes count against the spill limit too.
void Picker::release_on_host_for(const Need& need, Bytes growth) {
  for (bool advanced = false;
       growth != 0_B && growth <= quota_->spill_limit() && table_->on_host() + growth > quota_->spill_limit();) {
    Page* const page = take_passed(need, Tier::host, std::nullopt, advanced);
    if (page == nullptr) return;
    table_->release({&page, 1});
  }
}

/// Releases idle pages, which are of the wrong size, so that `growth` fits `room` and stays about under the ceiling.
/// Releases none if it cannot fit.
void Picker::release_for(const Need& need, Bytes growth, Room room) {
  // Without some tolerance, a loop at the ceiling would trade the two sizes back and forth for ever.
  const Bytes tolerance = capabilities_.large_page / 2;
  Bytes over_ceiling = excess(quota_->held() + growth, quota_->ceiling(need.block));
  if (over_ceiling <= tolerance || idle_->oldest(Tier::device) == nullptr) over_ceiling = 0_B;
  if (over_ceiling == 0_B && growth <= room.least()) return;
  if (room.device == Room::unbounded) room = quota_->room_on_device(need.margin);

  for (;; over_ceiling = 0_B) {
    const Bytes required = excess(growth, room.least());
    std::vector<Page*> doomed;
    Bytes freed{};
    Epoch last_use = 0;
    try {
      for (bool advanced = false; freed < std::max(required, over_ceiling); freed += doomed.back()->size) {
        doomed.reserve(std::bit_ceil(doomed.size() + 1));
        Page* page = take_passed(need, Tier::device, std::nullopt, advanced);
        if (page == nullptr && freed < required && need.effort == Effort::waiting) {
          page = idle_->oldest(Tier::device);
          if (page != nullptr) idle_->take(*page);
        }
        if (page == nullptr) break;
        doomed.push_back(page);
        last_use = std::max(last_use, page->last_use);
      }
      if (freed < required) throw quota_->refusal(room, growth - freed);
      await(need, last_use);
    } catch (...) {
      for (Page* page : doomed | std::views::reverse) idle_->put(*page);
      throw;
    }
    table_->release(doomed);
    // Pages that wait for their fence are needed too. Or a loop would release them and make them again in every pass.
    if (freed < over_ceiling) quota_->note_needed(quota_->held() + growth);

    // An overdrawn budget shows no room, whatever it is owed.
    if (growth <= room.budget) return;
    room = quota_->room_on_device(need.margin);
    if (growth <= room.budget) return;
  }
}

}  // namespace pagewell
