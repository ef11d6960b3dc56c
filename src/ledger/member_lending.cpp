// How a member lends the share of its paused regions, and takes it back.
#include "ledger/member.h"

namespace pagewell::ledger {
namespace {

using namespace std::chrono_literals;

/// Past every ticket on the device, and comparable with those on other devices.
std::uint64_t next_ticket(const Shares& shares) {
  auto ticket = static_cast<std::uint64_t>(std::chrono::system_clock::now().time_since_epoch().count());
  for (const Claim& other : shares.others) ticket = std::max(ticket, other.ticket + 1);
  return ticket;
}

}  // namespace

/// Lends what is paused. What was lent and is no longer paused comes back as soon as it fits.
void Member::settle_loan() {
  if (granted_) return;
  shares_.mine.floor = 0_B;
  Claim wish = shares_.mine;
  wish.lent = wish.paused;
  if (wish.lent >= shares_.mine.lent || shares_.admit(wish)) shares_.mine = wish;
}

void Member::note_paused(Bytes total) noexcept {
  attempt([&] {
    const Lock held = lock();
    inherited_paused_ = std::min(inherited_paused_, total);
    const Bytes paused = total - inherited_paused_;
    Claim& mine = shares_.mine;
    if (mine.paused == paused && mine.lent == paused && mine.floor == 0_B) return;
    update([&] {
      mine.paused = paused;
      mine.has_regions = 1;
      settle_loan();
    });
  });
}

Claim Member::after_resume(Bytes size, Bytes idle) const {
  Claim wish = shares_.mine;
  wish.floor = std::max(wish.floor, wish.held + excess(size, idle));
  wish.lent = std::min(wish.lent, excess(wish.paused, size));
  return wish;
}

bool Member::grant(const Claim& wish, std::optional<Bytes> free) {
  Shares recalled = shares_;
  recalled.mine.lent = wish.lent;
  const Bytes reach = std::min(recalled.room(free), free.value_or(unlimited));
  if (wish.floor - wish.held > reach || !shares_.admit(wish)) return false;
  shares_.mine = wish;
  return true;
}

void Member::recall(Bytes size, Bytes idle) {
  const auto granted = [&] {
    Lock held = lock();
    const std::optional<Bytes> free = device_free(held);
    bool fits = false;
    update([&] { fits = grant(after_resume(size, idle), free); });
    return fits;
  };
  if (granted()) return;
  ask_neighbours(unlimited + unlimited);
  if (granted()) return;
  const Shares now = shares();
  const bool queued = std::ranges::any_of(now.others, [](const Claim& other) { return other.ticket != 0; });
  const Bytes growth = excess(size, idle);
  throw Error{Code::out_of_memory,
              concat("it needs ", size, " on device ", device_.uuid, ", but ",
                     queued && growth <= now.room() ? "other processes wait ahead of it" : now.shortage(growth),
                     now.others.empty() ? "" : "." + now.neighbours() + " Give `resume` a timeout to wait for them")};
}

bool Member::await(Bytes size, Bytes idle) {
  Lock held = lock();
  const std::optional<Bytes> free = device_free(held);
  Claim& mine = shares_.mine;
  update([&] {
    const Claim wish = after_resume(size, idle);
    granted_ = grant(wish, free);
    mine.ticket = granted_ ? 0 : mine.ticket != 0 ? mine.ticket : next_ticket(shares_);
    mine.wanted_floor = wish.floor;
    mine.wanted_lent = wish.lent;
    mine.idle = granted_ ? 0_B : idle;
  });
  if (granted_ || !in_touch_) return granted_;

  // A wait may be long, so it takes the neighbours' idle pages only when those would end it.
  Shares trimmed = shares_;
  Bytes spare{};
  std::vector<Claim> whom;
  for (Claim& other : trimmed.others) {
    Bytes unused{};
    attempt([&] { unused = std::min(other.held, file_->usage(other).idle); });
    if (unused != 0_B) whom.push_back(other);
    other.held -= unused;
    spare += unused;
  }
  const Claim wish = after_resume(size, idle);
  if (trimmed.admit(wish) && (!free || wish.floor - wish.held <= *free + spare)) {
    ask(held, whom, 100ms, [] { return false; });
  }
  return false;
}

void Member::stop_waiting() noexcept {
  attempt([this] {
    const Lock held = lock();
    granted_ = false;
    update([this] {
      shares_.mine.ticket = 0;
      shares_.mine.idle = 0_B;
      settle_loan();
    });
  });
}

}  // namespace pagewell::ledger
