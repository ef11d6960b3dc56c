#include "ledger/member.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <fstream>
#include <random>
#include <thread>

namespace pagewell::ledger {
namespace {

using namespace std::chrono_literals;

constexpr auto patience_for_turn = 10s;
constexpr auto patience_for_answers = 2s;

std::mutex members_mutex;      // One for all members, so that a fork can take it.
std::uint64_t generation = 0;  // Forks since the library was loaded.
std::atomic<std::uint64_t> identity{0};

[[gnu::constructor(members_around_files)]] void guard_against_fork() {
  pthread_atfork([] { members_mutex.lock(); }, [] { members_mutex.unlock(); },
                 [] {
                   ++generation;
                   identity = 0;
                   members_mutex.unlock();
                 });
}

Claim first_claim(std::uint64_t process, Bytes total) {
  Claim claim{.process = process, .group = process, .pid = static_cast<std::uint64_t>(getpid()), .total = total};
  if (struct stat space{}; stat("/proc/self/ns/pid", &space) == 0) claim.pid_namespace = space.st_ino;
  std::ifstream{"/proc/self/comm"}.getline(claim.name.data(), std::ssize(claim.name));
  // The kernel may have cut a character in half, and the name goes into messages.
  std::ranges::replace_if(claim.name, [](unsigned char byte) { return byte >= 0x80; }, '?');
  return claim;
}

/// Past every ticket on the device, and comparable with those on other devices.
std::uint64_t next_ticket(const Shares& shares) {
  auto ticket = static_cast<std::uint64_t>(std::chrono::system_clock::now().time_since_epoch().count());
  for (const Claim& other : shares.others) ticket = std::max(ticket, other.ticket + 1);
  return ticket;
}

}  // namespace

std::uint64_t new_identity() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>{1}(source);
}

std::uint64_t process_identity() {
  if (std::uint64_t none = 0; identity == none) identity.compare_exchange_strong(none, new_identity());
  return identity;
}

// Keeping in touch

Member::Member(DeviceFacts facts, bool required, std::uint64_t process)
    : device_{std::move(facts)},
      generation_{generation},
      named_folder_{state_folder_is_named()},
      shares_{.mine = first_claim(process, device_.total), .others = {}, .overcommits = device_.overcommits} {
  try {
    enter(state_folder());
  } catch (const Error& error) {
    if (required || named_folder_) throw;
    lose_touch(error);
  }
}

void Member::enter(std::string folder) {
  auto file = std::make_unique<LedgerFile>(folder, device_.uuid, Access::write);
  {
    const auto turn = file->take_turn(patience_for_turn);
    shares_.others = file->claims();
    file->take_slot(shares_.mine, shares_.others);
  }
  folder_ = std::move(folder);
  file_ = std::move(file);
  usage_lost_ = true;
  in_touch_ = true;
}

void Member::lose_touch(const Error& error) {
  in_touch_ = false;
  if (std::exchange(warned_, true)) return;
  (void)std::fprintf(stderr, "pagewell: %s Meanwhile, this process and its neighbours cannot see each other.\n",
                     error.what());
}

Member::Lock Member::lock() {
  Lock lock{members_mutex};
  if (std::exchange(generation_, generation) == generation) return lock;

  const Claim parent = std::exchange(shares_.mine, first_claim(process_identity(), device_.total));
  shares_.others.clear();
  shares_.mine.cap = parent.cap;
  if (parent.cap != 0_B) shares_.mine.group = parent.group;
  inherited_held_ += parent.held;
  inherited_paused_ += parent.paused;
  granted_ = false;
  file_.reset();
  named_folder_ = state_folder_is_named();
  try {
    enter(state_folder());
  } catch (const Error& error) {
    lose_touch(error);
  }
  if (forked_) forked_();
  return lock;
}

/// Runs `step`, which may change `shares_.mine`, on the latest claims and in one turn.
template <class Step>
void Member::update_or_throw(Clock::duration patience, Step step) {
  const auto turn = file_->take_turn(patience);
  shares_.others = file_->claims(shares_.mine.slot);
  for (const Claim& loan : shares_.end_bare_loans()) file_->write({.slot = loan.slot});
  const Claim before = shares_.mine;
  step();
  if (shares_.mine != before || !in_touch_) file_->write(shares_.mine);
  in_touch_ = true;
}

/// The same with no failure: `step` runs once, and must not throw `Error`.
template <class Step>
void Member::update(Step step) {
  bool done = false;
  try {
    if (in_touch_) update_or_throw(patience_for_turn, [&] { done = (step(), true); });
  } catch (const Error& error) {
    lose_touch(error);
  }
  if (!done) step();
}

bool Member::mend() {
  const Lock held = lock();
  const bool deleted = file_ && file_->deleted();
  if (file_ && (deleted || !in_touch_) && Clock::now() >= next_mending_) {
    // A default folder that has gone is made and checked anew.
    attempt([&] { deleted ? enter(named_folder_ ? folder_ : state_folder()) : update_or_throw(0s, [] {}); });
    next_mending_ = Clock::now() + 250ms;
  }
  return usage_lost_;
}

void Member::attach(Driver& driver, std::function<void()> forked) {
  const Lock held = lock();
  driver_ = device_.overcommits ? nullptr : &driver;
  forked_ = std::move(forked);
}

Shares Member::shares() {
  const Lock held = lock();
  update([] {});
  return shares_;
}

/// Drops the lock meanwhile, since the driver may be busy for long.
std::optional<Bytes> Member::device_free(Lock& lock) {
  Driver* const driver = driver_;
  if (driver == nullptr) return {};
  lock.unlock();
  const Finally relock{[&] { lock.lock(); }};
  return driver->memory().free;
}

// Asking for idle pages

/// Returns when `enough()`, or when all have answered, ended or begun to ask themselves.
template <class Enough>
void Member::ask(Lock& lock, std::vector<Claim> whom, Clock::duration patience, Enough enough) {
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

bool Member::has_lent() {
  const Lock held = lock();
  return shares_.mine.lent != 0_B;
}

bool Member::asked() {
  const Lock held = lock();
  return in_touch_ && file_->rung(shares_.mine);
}

void Member::answer() {
  const Lock held = lock();
  update([this] { ++shares_.mine.answers; });
}

void Member::publish(Usage usage) {
  const Lock held = lock();
  usage.live = excess(usage.live, inherited_held_ + inherited_paused_);
  usage.idle = std::min(usage.idle, shares_.mine.held);
  if (!usage.tags.empty() && shares_.mine.has_regions == 0) update([this] { shares_.mine.has_regions = 1; });
  usage_lost_ = !in_touch_ || !attempt([&] { file_->write(shares_.mine, usage); });
}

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

bool Member::reserves() {
  const Lock held = lock();
  return shares_.mine.reserved != 0_B;
}

// Taking and giving

/// Calls `use(room)` in a turn. The driver is asked for its free memory only where a neighbour's reservation is at
/// stake.
template <class Use>
void Member::with_room(Use use) {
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
std::string Member::neighbours() { return shares().neighbours(); }

// Lending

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
