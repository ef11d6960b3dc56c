#include "ledger/presence.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/fork.h"
#include "base/random.h"
#include "base/run_state.h"

namespace pagewell::ledger {
namespace {

struct Identity {
  std::uint64_t value = new_identity();
};

RunState run_state_of(const Claim& other, const Claim& mine) {
  return other.pid_namespace == mine.pid_namespace ? run_state(other.pid) : RunState::unknown;
}

}  // namespace

std::uint64_t new_identity() { return random_number(); }

std::uint64_t process_identity() { return process_local<Identity>().value; }

std::uint64_t own_pid_namespace() {
  struct stat space{};
  return stat("/proc/self/ns/pid", &space) == 0 ? space.st_ino : 0;
}

Claim first_claim(std::uint64_t process, Bytes total, std::string_view name) {
  Claim claim{.process = process, .group = process, .pid = static_cast<std::uint64_t>(getpid()), .total = total};
  claim.pid_namespace = own_pid_namespace();
  name.copy(claim.name.data(), claim.name.size());
  // That may have cut a character in half, and the name goes into messages.
  std::ranges::replace_if(claim.name, [](unsigned char byte) { return byte >= 0x80; }, '?');
  return claim;
}

bool is_stopped(const Claim& other, const Claim& mine) { return run_state_of(other, mine) == RunState::stopped; }

bool is_unresponsive(const Claim& other, const Claim& mine, const LedgerFile& file) {
  const RunState state = run_state_of(other, mine);
  if (state == RunState::stopped) return true;
  // One that seems to run is more likely short of processor time than in a frozen cgroup, so it gets longer.
  const auto grace = state == RunState::running ? time_to_answer : std::chrono::milliseconds{0};
  return std::chrono::system_clock::now() - grace > file.heartbeat_due(other);
}

}  // namespace pagewell::ledger
