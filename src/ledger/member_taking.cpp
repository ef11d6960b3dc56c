// How a member gets memory: its reservation, each page, and the idle pages of its neighbours.
#include <thread>

#include "ledger/member.h"

namespace pagewell::ledger {
namespace {

using namespace std::chrono_literals;

constexpr auto patience_for_answers = 2s;

}  // namespace

// Reserving

void Member::reserve(Bytes size, std::uint64_t group) {
  Lock held = lock();
  if (!file_ || file_->deleted()) enter(state_folder());
  const auto wish = [&] {
    Claim claim = shares_.mine;
    claim.cap = claim.reserved = size;
    claim.group = size != 0_B ? group : claim.process;
    return claim;
  };
  const auto admitted = [&] {
    bool fits = false;
    update_or_throw(patience_for_turn, [&] {
      fits = size == 0_B || (size <= device_.total && shares_.admit(wish()));
      if (!fits) return;
      file_->write(wish());  // First, so that a failure changes nothing.
      shares_.mine = wish();
    });
    return fits;
  };
  if (admitted()) return;

  const auto refusal = [&](const auto&... reason) {
    return Error{Code::out_of_memory, "a budget of ", size, " does not fit device ", device_.uuid, reason...};
  };
  if (size > device_.total) throw refusal(", which has ", device_.total, " in all. Ask for less.");
  if (size < shares_.mine.held) {
    throw refusal(": this process already holds ", shares_.mine.held, ". Free some memory and trim, or ask for more.");
  }
  Shares unreserved = shares_;
  unreserved.mine.cap = unreserved.mine.reserved = 0_B;
  ask(held, unreserved.worth_asking({}), patience_for_answers, [&] { return shares_.admit(wish()); });
  if (admitted()) return;
  throw refusal(": other processes hold or have reserved ", committed(shares_.others), " of its ", device_.total, ".",
                shares_.neighbours(), " Ask for less, or pause or end one of them.");
}

Bytes Member::reserved() {
  const Lock held = lock();
  return shares_.mine.reserved;
}

// Taking and giving

/// Calls `use(room)` in a turn. The driver is asked for its free memory only where a neighbour's reservation is at
/// stake.
void Member::with_room(const std::function<void(Bytes)>& use) {
  Lock held = lock();
  const auto at_stake = [this] { return driver_ != nullptr && shares_.owed_to_others() != 0_B; };
  bool done = false;
  while (!done) {
    const std::optional<Bytes> free = at_stake() ? device_free(held) : std::nullopt;
    update([&] {
      done = free || !at_stake();
      if (done) use(shares_.room(free));
    });
  }
}

Bytes Member::room() {
  Bytes found{};
  with_room([&](Bytes room) { found = room; });
  return found;
}

bool Member::take(Bytes size) {
  bool fits = false;
  with_room([&](Bytes room) {
    fits = size <= room;
    if (fits) shares_.mine.held += size;
  });
  return fits;
}

void Member::give(Bytes size) noexcept {
  attempt([&] {
    const Lock held = lock();
    update([&] {
      inherited_held_ = excess(inherited_held_, excess(size, shares_.mine.held));
      shares_.mine.held = excess(shares_.mine.held, size);
    });
  });
}

std::string Member::refusal(Bytes size) { return shares().shortage(size); }
bool Member::capped() { return shares().mine.cap != 0_B; }
std::string Member::neighbours() { return shares().neighbours(); }

// Asking for idle pages

/// Returns when `enough()`, or when all have answered, ended or begun to ask themselves.
void Member::ask(Lock& lock, std::vector<Claim> whom, Clock::duration patience, const std::function<bool()>& enough) {
  if (whom.empty() || !in_touch_) return;
  const Finally hush{[this] { file_->hush(); }};
  if (!attempt([&] { std::ranges::for_each(whom, [this](const Claim& other) { file_->ring(other); }); })) return;
  for (const auto deadline = Clock::now() + patience; !whom.empty() && in_touch_ && Clock::now() < deadline;) {
    lock.unlock();
    std::this_thread::sleep_for(2ms);
    lock.lock();
    update([] {});
    if (enough()) return;
    std::erase_if(whom, [this](const Claim& before) {
      const auto now = std::ranges::find(shares_.others, before.process, &Claim::process);
      return now == shares_.others.end() || now->answers != before.answers || now->asking != 0;
    });
  }
}

bool Member::ask_neighbours(Bytes size) {
  Lock held = lock();
  const auto reach = [&] {
    const std::optional<Bytes> free = device_free(held);
    return std::min(shares_.room(free), free.value_or(unlimited));
  };
  update([this] { shares_.mine.asking = 1; });
  const Finally done{[this] { attempt([this] { update([this] { shares_.mine.asking = 0; }); }); }};
  const Bytes before = reach();
  if (before >= size) return true;
  const std::optional<Bytes> free = device_free(held);
  ask(held, shares_.worth_asking(free), patience_for_answers, [&] { return reach() >= size; });
  return reach() > before;
}

}  // namespace pagewell::ledger
