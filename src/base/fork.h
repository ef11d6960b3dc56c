// What the library's state does in a forked child.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace pagewell {

/// Fork handlers prepare in the reverse of the order in which they were registered, and must take locks in the order
/// in which they nest. Those under the heaps' locks are registered by constructors with these priorities.
///
/// None is registered later than the library's loading: glibc before 2.36 makes that wait for a fork in progress, which
/// may itself be waiting for the caller's lock.
enum ForkOrder : std::uint8_t {
  process_first = 101,  // The count of forks, the threads and the descriptors.
  shared_host_pages,    // A child has its copies of them before the rest of its handlers run.
  ledger_members,
  ledger_budgets,
};

/// How many forks lead from the process that loaded the library to this one.
std::uint64_t fork_count();

/// This process's one `State`, which is never destroyed. A forked child gets a new one, whatever locks the old one has.
template <class State>
State& process_local() {
  struct Entry {
    std::uint64_t forks = fork_count();
    State state{};
  };
  static std::atomic<Entry*> current{nullptr};
  Entry* found = current;
  if (found != nullptr && found->forks == fork_count()) return found->state;
  auto made = std::make_unique<Entry>();
  return current.compare_exchange_strong(found, made.get()) ? made.release()->state : found->state;
}

}  // namespace pagewell
