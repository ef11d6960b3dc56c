#include "move/tiering.h"

#include <algorithm>
#include <bit>

namespace pagewell {
namespace {

using Time = Tiering::Time;

/// What was used this few calls ago is probably an input of the operation that is allocating.
constexpr Time least_age = 4;
/// Uses that are closer than this belong to one computation.
constexpr Time least_gap = 8;
/// Each stop drains the device, so it frees this many large pages more than are needed, where they are cheap.
constexpr std::uint64_t pages_to_spare = 4;
/// Data that is used, or left, for this many of its periods is taking turns with other data.
constexpr Time periods_in_a_turn = 16;
/// Enough for the link not to wait for stops and for the driver's calls.
constexpr Bytes most_read_ahead = 1_GiB;

template <class Keep>
std::vector<PageUse> select(Tiering::Pages pages, const Keep& keep) {
  std::vector<PageUse> kept;
  std::ranges::copy_if(pages, std::back_inserter(kept), keep);
  return kept;
}

Bytes size_of(Tiering::Pages pages) {
  Bytes size{};
  for (const PageUse& one : pages) size += one.page->size;
  return size;
}

bool can_leave(const PageUse& one) { return !one.on_host() && !one.stays && !one.wanted; }
bool can_return(const PageUse& one) { return one.on_host() && !one.page->exposed; }
bool is_overdue(const PageUse& one, Time now) { return now - one.use.last > one.use.period + one.use.period / 4; }
/// A temporary is used a few times in a row and then freed, so it is not worth another page's eviction.
bool is_revisited(const PageUse& one) {
  constexpr unsigned least_uses = 8;
  return one.use.last - one.use.previous >= least_gap || one.page->exile.uses >= least_uses;
}

/// If data that was in steady use, and made way for other data, is used again after a long time, that swap is undone
/// at once. Waiting for a second use would cost a whole pass over the link.
Moves for_return_of_a_turn(Tiering::Pages pages, Time since) {
  const auto back = std::ranges::find_if(pages, [&](const PageUse& one) {
    const Page::Exile& exile = one.page->exile;
    return can_return(one) && one.use.last > since && exile.uses == 1 && exile.period != 0 &&
           one.use.last - exile.evicted_at >= exile.period * periods_in_a_turn;
  });
  if (back == pages.end()) return {};
  const Time swap = back->page->exile.evicted_at;
  Moves moves{
      .splits = {},
      .out = select(pages, [&](const PageUse& one) { return can_leave(one) && one.page->returned_at == swap; }),
      .in = select(pages, [&](const PageUse& one) { return can_return(one) && one.page->exile.evicted_at == swap; })};
  return moves.out.empty() ? Moves{} : moves;
}

/// How long the program's loop is: nine in ten pages are used at least this often.
Time usual_period(Tiering::Pages pages) {
  std::vector<Time> periods;
  for (const PageUse& one : pages) periods.push_back(one.use.period);
  if (periods.empty()) return 0;
  const auto usual = periods.begin() + static_cast<std::ptrdiff_t>(periods.size() * 9 / 10);
  std::ranges::nth_element(periods, usual);
  return *usual;
}

/// Ties go by place, so that neighbouring pages move together.
template <class Key>
void sort_by(std::vector<PageUse>& pages, const Key& key) {
  std::ranges::sort(pages, {}, [&](const PageUse& one) {
    const Site home = one.page->home;
    return std::tuple{key(one), home.extent->serial, home.extent->page_shift, home.slot};
  });
}

void sort_coldest_first(std::vector<PageUse>& pages) {
  sort_by(pages, [](const PageUse& one) { return one.use.last; });
}

/// The first pages that add up to `size`, or all.
std::vector<PageUse> first_of(std::vector<PageUse> pages, Bytes size) {
  std::size_t count = 0;
  for (Bytes sum{}; count < pages.size() && sum < size; ++count) sum += pages[count].page->size;
  pages.resize(count);
  return pages;
}

}  // namespace

Bytes Tiering::gain_of(const PageUse& one) const {
  const bool splittable = !one.on_host() && !one.stays && one.page->size / small_page_ <= 64;
  return splittable ? one.page->size - small_page_ * static_cast<std::uint64_t>(std::popcount(one.pieces)) : 0_B;
}

/// The emptiest come first.
std::vector<PageUse> Tiering::sparse(Pages pages, bool at_least_half) const {
  std::vector<PageUse> found = select(
      pages, [&](const PageUse& one) { return gain_of(one) >= (at_least_half ? one.page->size / 2 : small_page_); });
  sort_by(found, [this](const PageUse& one) { return ~raw(gain_of(one)); });
  return found;
}

/// With no `age`, any page will do.
std::vector<PageUse> Tiering::to_evict(Pages pages, Bytes size, std::optional<Time> age, Time now) const {
  std::vector<PageUse> cold = select(pages, [&](const PageUse& one) {
    const bool old = !age || (!one.fresh && one.use.last + *age <= now);
    return can_leave(one) && old && gain_of(one) < one.page->size / 2;
  });
  // A small page takes as many calls to move as a large one.
  sort_by(cold, [this](const PageUse& one) { return std::pair{one.page->size == small_page_, one.use.last}; });
  return first_of(std::move(cold), size);
}

std::vector<PageUse> Tiering::next_to_leave(Pages pages, Bytes size, Time now) const {
  std::vector<PageUse> cold = to_evict(pages, size, std::max(least_age, usual_period(pages) * 2), now);
  std::erase_if(cold, [now](const PageUse& one) { return !is_overdue(one, now); });
  return cold;
}

/// Those that are overdue, the coldest first, and then those that a loop has only just passed.
std::vector<PageUse> Tiering::needed_last(Pages pages, Bytes size, Time now) const {
  std::vector<PageUse> later = select(pages, [&](const PageUse& one) {
    return can_leave(one) && !one.fresh && one.use.last < now && (!one.young || one.use.last + least_gap < now);
  });
  sort_by(later, [&](const PageUse& one) {
    const Time order = is_overdue(one, now) ? one.use.last : ~(one.use.last + one.use.period);
    return std::pair{one.page->size == small_page_, order};
  });
  return first_of(std::move(later), size);
}

Moves Tiering::for_shortage(Pages pages, Shortage shortage, Time now) const {
  Moves moves;
  Bytes gain{};
  for (const PageUse& one : sparse(pages, false)) {
    const bool cheap = gain_of(one) >= one.page->size / 2;
    if (gain >= shortage.lacking + (cheap ? one.page->size * pages_to_spare : 0_B)) break;
    moves.splits.push_back(one);
    gain += gain_of(one);
  }
  if (gain >= shortage.lacking) return moves;
  if (!shortage.may_evict) return {};

  // It spills anyway, and a page that is mostly full costs more to split than to evict.
  gain = 0_B;
  moves.splits = sparse(pages, true);
  for (const PageUse& one : moves.splits) gain += gain_of(one);
  Time age = std::max(least_age, now < horizon_ends_ ? horizon_ : 0);
  if (now >= evicts_in_use_until_) age = std::max(age, usual_period(pages) * 2);
  moves.out = to_evict(pages, shortage.lacking - gain, shortage.may_spill ? std::optional{age} : std::nullopt, now);
  gain += size_of(moves.out);
  return shortage.may_spill || gain >= shortage.lacking ? moves : Moves{};
}

Moves Tiering::for_neighbour(Pages pages) const {
  Moves moves{.splits = sparse(pages, true), .out = {}, .in = {}};
  return moves.splits.size() >= pages_to_spare ? moves : Moves{};
}

void Tiering::note_rent(Bytes rent, Bytes spilled, Time now) {
  // An eviction and its return take as long as this many passes over the link, with the driver's calls.
  constexpr double break_even = 3.5;
  constexpr Time between_spikes = 256;
  constexpr Time lesson_lasts = 1U << 18U;
  if (now > spike_.last_use + between_spikes) spike_ = {};
  spike_ = {.last_use = now, .rent = spike_.rent + rent, .peak = std::max(spike_.peak, spilled)};
  if (static_cast<double>(raw(spike_.rent)) > break_even * static_cast<double>(raw(spike_.peak))) {
    evicts_in_use_until_ = now + lesson_lasts;
  }
}

void Tiering::learn(Pages pages, Time now) {
  constexpr Time shortest = 1U << 10U;
  constexpr Time longest = 1U << 20U;
  Bytes spilled{};
  Bytes rent{};
  Time longest_gap = 0;
  for (const PageUse& one : pages) {
    if (!one.on_host()) continue;
    spilled += one.page->size;
    Page::Exile& exile = one.page->exile;
    if (one.use.last <= exile.used_last) continue;
    exile.used_last = one.use.last;
    if (exile.evicted_at == 0) rent += one.page->size;
    if (exile.uses++ != 0 || exile.evicted_at == 0 || exile.used_before == 0) continue;
    const Time gap = one.use.last - exile.used_before;
    const bool too_soon = (one.use.last - exile.evicted_at) * 3 < gap;
    regretted_ = too_soon ? regretted_ + one.page->size : excess(regretted_, one.page->size);
    if (too_soon) longest_gap = std::max(longest_gap, gap);
  }
  if (rent != 0_B) note_rent(rent, spilled, now);
  // Any spike displaces a few pages just before their use. Only a loop does it to all of them, time after time.
  if (longest_gap == 0 || regretted_ <= spilled * 2) return;
  horizon_ = longest_gap * 2;
  horizon_ends_ = now + std::clamp(longest_gap * 16, shortest, longest);
}

Moves Tiering::for_uses(Pages pages, std::vector<Vacancy> vacancies, Time since, Time now) const {
  if (Moves moves = for_return_of_a_turn(pages, since); moves.any()) return moves;
  std::vector<PageUse> spilled = select(pages, can_return);
  sort_by(spilled, [](const PageUse& one) { return ~one.use.last; });
  std::vector<PageUse> cold = select(pages, [&](const PageUse& one) { return can_leave(one) && is_overdue(one, now); });
  sort_coldest_first(cold);
  std::ranges::sort(vacancies, {}, &Vacancy::since);

  Moves moves;
  auto vacancy = vacancies.begin();
  auto victim = cold.begin();
  Bytes room{};
  // Gathers room for a page, of what has been unused since before `time`.
  const auto admit = [&](const PageUse& one, Time time, bool evicting) {
    for (; room < one.page->size && vacancy != vacancies.end() && vacancy->since < time; ++vacancy)
      room += vacancy->size;
    for (; evicting && room < one.page->size && victim != cold.end() && victim->use.last < time; ++victim) {
      room += victim->page->size;
      moves.out.push_back(*victim);
    }
    if (room < one.page->size) return false;
    room -= one.page->size;
    moves.in.push_back(one);
    return true;
  };

  // Unless evictions keep coming too soon, one ends with the page's first use that finds any room.
  const auto is_displaced = [&](const PageUse& one) { return one.page->exile.evicted_at != 0 && now >= horizon_ends_; };
  std::erase_if(spilled, [&](const PageUse& one) {
    return one.use.last > since &&
           ((is_displaced(one) && admit(one, now + 1, false)) || admit(one, one.use.previous, is_revisited(one)));
  });
  if (moves.in.empty()) return {};

  // Once the program has turned to other data, the rest of that data comes in the same stop.
  if (!moves.out.empty()) {
    for (const PageUse& one : spilled) {
      if (one.use.last != 0 && !is_overdue(one, now)) admit(one, one.use.last, true);
    }
    return moves;
  }
  // It reads ahead as much as has come back since the last eviction, of what was used about when these pages were.
  const Time then = moves.in.front().page->exile.used_before;
  std::erase_if(spilled, [&](const PageUse& one) { return !is_displaced(one) || one.use.last == 0; });
  sort_by(spilled, [&](const PageUse& one) { return std::max(one.use.last, then) - std::min(one.use.last, then); });
  for (const PageUse& one : first_of(std::move(spilled), std::min(returned_, most_read_ahead)))
    admit(one, now + 1, false);
  return moves;
}

Moves Tiering::for_tiles(Pages pages, Bytes room, Time call) const {
  const std::vector<PageUse> named = select(pages, [&](const PageUse& one) { return one.use.last == call; });
  const Bytes workspace = small_page_ * 16;  // cuBLAS may name its 32 MiB.
  Bytes all{};
  for (const PageUse& one : named) all += one.share;
  const std::vector<PageUse> inputs = select(named, [&](const PageUse& one) {
    const Page::Exile& exile = one.page->exile;
    const bool is_new = exile.evicted_at == 0;
    if (!can_return(one) || (is_new && exile.uses < 2)) return false;
    return (is_new && one.young && call - one.use.previous < least_gap) || all > one.block * 5 / 2 + workspace;
  });
  if (inputs.empty()) return {};

  Moves moves{.splits = {}, .out = needed_last(pages, excess(size_of(inputs), room), call), .in = {}};
  moves.in = for_room(inputs, room + size_of(moves.out)).in;
  return moves.in.empty() ? Moves{} : moves;
}

Moves Tiering::for_room(Pages pages, Bytes room) {
  std::vector<PageUse> spilled = select(pages, can_return);
  sort_by(spilled, [](const PageUse& one) { return std::pair{one.page->size, ~one.use.last}; });
  Moves moves;
  for (const PageUse& one : spilled) {
    if (one.page->size > room) break;
    room -= one.page->size;
    moves.in.push_back(one);
  }
  return moves;
}

Moves Tiering::for_wanted(Pages pages, Bytes room) {
  Moves moves{
      .splits = {}, .out = {}, .in = select(pages, [](const PageUse& one) { return can_return(one) && one.wanted; })};
  std::vector<PageUse> others = select(pages, can_leave);
  sort_coldest_first(others);
  moves.out = first_of(std::move(others), excess(size_of(moves.in), room));
  return moves;
}

}  // namespace pagewell
