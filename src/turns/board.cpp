#include "turns/board.h"

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/run_state.h"

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t contention_lock = 0;  // Shared by all who wait or drain.
constexpr std::size_t living_lock(std::size_t slot) { return 1 + slot; }

constexpr auto time_to_leave = 5s;

std::string file_name() { return concat("turns.v", board_version); }

Liveness liveness_of(const Standing& other, const Standing& mine, Time now) {
  const Duration age = now - other.written;
  if (age < 4 * Board::heartbeat) return Liveness::responsive;
  // It may be in one long write to a disk. The system can say whether it is stopped only within a container.
  const bool stopped = other.pid_namespace == mine.pid_namespace && run_state(other.pid) == RunState::stopped;
  return stopped || age > 10s ? Liveness::silent : Liveness::responsive;
}

}  // namespace

template <class Step>
void Board::use(const Step& step) {
  try {
    step();
  } catch (const Error& error) {
    file_.reset();
    if (!std::exchange(warned_, true)) (void)std::fprintf(stderr, "pagewell: cannot take turns: %s\n", error.what());
  }
}

bool Board::contended() {
  bool found = false;
  use([&] { found = file_ && file_->is_locked(contention_lock); });
  return found;
}

/// A record that is being written stands as it was.
std::vector<std::optional<Standing>> Board::read_slots() {
  std::vector<std::optional<Standing>> slots(file_.value().read(0, std::as_writable_bytes(std::span{records_})) /
                                             sizeof(Record));
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    if (const std::optional<Standing> whole = decode(records_[slot])) last_whole_[slot] = *whole;
    if (const auto known = last_whole_.find(slot); known != last_whole_.end()) slots[slot] = known->second;
  }
  return slots;
}

std::vector<Neighbour> Board::read(const Standing& mine, Time now) {
  std::vector<Neighbour> others;
  use([&] {
    mend(now);
    if (!file_) return;
    const std::vector<std::size_t> living = file_->locked(living_lock(0), most_processes);
    for (std::size_t slot = 0; const std::optional<Standing>& one : read_slots()) {
      const bool alive = std::ranges::binary_search(living, living_lock(slot++));
      if (!one || one->process == mine.process) continue;
      if (alive) others.push_back({*one, liveness_of(*one, mine, now)});
      if (!alive && now < one->written + time_to_leave) others.push_back({*one, Liveness::leaving});
    }
  });
  return others;
}

std::vector<Standing> Board::glance() {
  std::vector<Standing> found;
  attempt([&] {
    Board board;
    const std::vector<std::size_t> living = board.file_.emplace(state_folder(Access::read), file_name(), Access::read)
                                                .locked(living_lock(0), most_processes);
    for (std::size_t slot = 0; const std::optional<Standing>& one : board.read_slots()) {
      if (std::ranges::binary_search(living, living_lock(slot++)) && one) found.push_back(*one);
    }
  });
  return found;
}

void Board::mend(Time now) {
  if (now < next_check_ && next_check_ < now + 2 * heartbeat) return;  // The clock may have been set back.
  next_check_ = now + heartbeat;
  if (!file_ || file_->deleted()) enter(now);
}

void Board::enter(Time now) {
  const ledger::LockFile& file = file_.emplace(state_folder(), file_name(), Access::write);
  contending_ = false;
  last_whole_.clear();
  const std::vector<std::optional<Standing>> slots = read_slots();
  for (slot_ = 0; slot_ < most_processes; ++slot_) {
    const std::optional<Standing> last = slot_ < slots.size() ? slots[slot_] : std::nullopt;
    if ((!last || now >= last->written + time_to_leave) && file.lock(living_lock(slot_), Access::write)) return;
  }
  throw Error{Code::unavailable, most_processes, " processes do so already. End some."};
}

void Board::write(const Standing& mine) {
  use([&] {
    mend(mine.written);
    if (!file_) return;
    file_->write(slot_ * sizeof(Record), encode(mine));
    const bool contending = mine.waits != 0 || mine.phase == Phase::draining || mine.phase == Phase::drained;
    if (contending && !contending_) contending_ = file_->lock(contention_lock, Access::read);
    if (!contending && std::exchange(contending_, false)) file_->unlock(contention_lock);
  });
}

}  // namespace pagewell::turns
