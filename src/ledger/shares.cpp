#include "ledger/shares.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace pagewell::ledger {
namespace {

using Claims = std::vector<Claim>;

struct Group {
  Bytes held{};
  Bytes taken{};  // With what resumes have been granted.
  Bytes external{};
  Bytes reserved{};
  Bytes lent{};

  [[nodiscard]] Bytes guaranteed() const { return excess(reserved, lent); }
  /// Only the device knows whether external memory is mapped, so it shows in the free memory and not here.
  [[nodiscard]] Bytes committed() const { return std::max(taken - external, guaranteed()); }
};

std::map<std::uint64_t, Group> groups_of(std::span<const Claim> claims) {
  std::map<std::uint64_t, Group> groups;
  for (const Claim& claim : claims) {
    Group& group = groups[claim.group];
    group.held += claim.held;
    group.taken += std::max(claim.held, claim.floor);
    group.external += std::min(claim.external, claim.held);
    group.reserved = std::max(group.reserved, claim.reserved);
    group.lent += claim.lent;
  }
  return groups;
}

bool any_reserved(std::span<const Claim> claims) {
  return std::ranges::any_of(claims, [](const Claim& claim) { return claim.reserved != 0_B; });
}

Bytes room_under_cap(const Claim& claim, const Group& group) {
  return claim.cap != 0_B ? excess(claim.cap, group.taken) : unlimited;
}

std::pair<std::uint64_t, std::uint64_t> place_in_queue(const Claim& waiter) { return {waiter.ticket, waiter.process}; }

Claim resumed(Claim waiter) {
  waiter.floor = std::max(waiter.floor, waiter.wanted_floor);
  waiter.lent = std::min(waiter.lent, waiter.wanted_lent);
  return waiter;
}

/// Whether `waiter` would fit if only the processes that `stay` were left, less their idle pages.
template <class Stay>
bool could_resume(const Shares& device, const Claim& waiter, Stay stays) {
  Claims rest;
  for (Claim claim : with(device.others, device.mine)) {
    claim.held = excess(claim.held, claim.idle);
    if (claim.is_bare_loan() || (claim.process != waiter.process && stays(claim))) rest.push_back(claim);
  }
  const Claims all = with(rest, resumed(waiter));
  return within_cap(all.back(), rest) && committed(all) <= device.capacity(all);
}

/// Whether `waiter` has a hope that does not rest on the processes that `stay`. The others may all end. But where one
/// that stays could make room, a budget with no regions is not counted on: it may well last for ever.
template <class Stay>
bool has_hope(const Shares& device, const Claim& waiter, Stay stays) {
  std::set<std::uint64_t> lenders{waiter.group};
  for (const Claim& claim : with(device.others, device.mine)) {
    if (claim.has_regions != 0) lenders.insert(claim.group);
  }
  const auto settled = [&](const Claim& claim) {
    return claim.reserved != 0_B && !lenders.contains(claim.group) && !stays(claim);
  };
  return could_resume(device, waiter, [&](const Claim& claim) { return stays(claim) || settled(claim); }) ||
         (could_resume(device, waiter, stays) && !could_resume(device, waiter, settled));
}

std::string described(const Claim& claim, const Claim& mine) {
  std::string text =
      concat("pid ", claim.pid, " (", in_quotes(claim.program()),
             claim.pid_namespace != mine.pid_namespace ? ", in another container" : "", ") holds ", claim.held);
  if (claim.group == mine.group && claim.cap != 0_B) {
    text += " of the same budget";
  } else if (claim.reserved != 0_B) {
    text += concat(" of a budget of ", claim.reserved);
  }
  if (claim.paused != 0_B) text += concat(", with ", claim.paused, " paused");
  return claim.ticket != 0 ? text + ", and waits to resume" : text;
}

}  // namespace

Claims with(Claims claims, const Claim& one) {
  claims.push_back(one);
  return claims;
}

bool within_cap(const Claim& claim, const Claims& rest) {
  return claim.cap == 0_B || groups_of(with(rest, claim))[claim.group].taken <= claim.cap;
}

Bytes committed(std::span<const Claim> claims) {
  Bytes sum{};
  for (const auto& [number, group] : groups_of(claims)) sum += group.committed();
  return sum;
}

Bytes Shares::capacity(std::span<const Claim> claims) const {
  const bool binding = overcommits ? any_reserved(claims) : std::ranges::any_of(claims, &Claim::restricts_others);
  return binding ? mine.total : unlimited;
}

Bytes Shares::owed_to_others() const {
  Bytes owed{};
  for (const auto& [number, group] : groups_of(others)) {
    if (number != mine.group) owed += std::max(group.taken, group.guaranteed()) - group.held;
  }
  return owed;
}

Bytes Shares::room(std::optional<Bytes> free) const {
  const Claims all = with(others, mine);
  const Group ours = groups_of(all)[mine.group];
  const Bytes granted = excess(mine.floor, mine.held);
  const Bytes promised = granted + excess(ours.guaranteed(), ours.taken);
  Bytes open = promised + excess(capacity(all), committed(all));
  if (free) open = std::min(open, excess(*free, owed_to_others()));
  return std::min(std::max(promised, open), granted + room_under_cap(mine, ours));
}

Bytes Shares::room_under_own_cap() const {
  return excess(mine.floor, mine.held) + room_under_cap(mine, groups_of(with(others, mine))[mine.group]);
}

bool Shares::admit(const Claim& wish) const {
  Claims ahead = others;
  for (Claim& other : ahead) {
    if (other.ticket == 0 || (mine.ticket != 0 && place_in_queue(mine) < place_in_queue(other))) continue;
    // One that needs memory from this process or another waiter cannot go first: everybody would stand still.
    const auto stays = [&](const Claim& claim) { return claim.ticket != 0 || claim.process == mine.process; };
    if (has_hope(*this, other, stays)) other = resumed(other);
  }
  const Claims all = with(ahead, wish);
  return within_cap(wish, ahead) && committed(all) <= std::max(capacity(all), committed(with(ahead, mine)));
}

std::vector<Claim> Shares::worth_asking(std::optional<Bytes> free) const {
  auto groups = groups_of(with(others, mine));
  const Bytes now = room(free);
  const bool device_full = free && *free < now;
  const bool capped = now >= room_under_cap(mine, groups[mine.group]);
  Claims chosen = others;
  std::erase_if(chosen, [&](const Claim& other) {
    const Group& theirs = groups[other.group];
    const bool helps = device_full || other.group == mine.group || (!capped && theirs.taken > theirs.guaranteed());
    return other.held == 0_B || !helps;
  });
  return chosen;
}

std::string Shares::shortage(Bytes size) const {
  if (size > room_under_own_cap()) {
    return concat("that would pass this process's budget of ", mine.cap);
  }
  if (mine.reserved != 0_B && mine.lent != 0_B) return "other processes have the share that its paused regions lent";
  return any_reserved(others) ? "other processes hold or have reserved the rest of the device" : "the device is full";
}

std::string Shares::neighbours(const std::function<bool(const Claim&)>& is_stopped) const {
  constexpr std::size_t most_named = 8;
  Claims named = others;
  const std::size_t count = others.size() - std::erase_if(named, std::mem_fn(&Claim::is_bare_loan));
  std::ranges::sort(named, std::greater{}, [](const Claim& claim) { return std::max(claim.held, claim.reserved); });
  named.resize(std::min(named.size(), most_named));
  std::string text;
  for (const Claim& claim : named) {
    text += (text.empty() ? " Its neighbours: " : "; ") + described(claim, mine);
    if (is_stopped(claim)) text += ", but is stopped";
  }
  if (count > named.size()) text += concat("; and ", count - named.size(), " more in `pagewell top`");
  return text.empty() ? text : text + ".";
}

std::vector<Claim> deadlocked(std::span<const Shares> devices) {
  std::vector<std::pair<const Shares*, Claim>> stuck;
  for (const Shares& device : devices) {
    for (const Claim& claim : with(device.others, device.mine)) {
      if (claim.ticket != 0) stuck.emplace_back(&device, claim);
    }
  }
  // Whoever could resume will run again, and may then make room for the next.
  for (bool moved = true; moved;) {
    std::set<std::uint64_t> waiting;
    for (const auto& [device, claim] : stuck) waiting.insert(claim.process);
    const auto stays = [&](const Claim& claim) { return waiting.contains(claim.process); };
    moved = std::erase_if(stuck, [&](const auto& one) { return has_hope(*one.first, one.second, stays); }) != 0;
  }
  Claims waiters;
  for (const auto& [device, claim] : stuck) waiters.push_back(claim);
  std::ranges::sort(waiters, {}, place_in_queue);
  return waiters;
}

}  // namespace pagewell::ledger
