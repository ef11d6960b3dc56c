#include "turns/remote.h"

#include <algorithm>
#include <thread>

#include "base/run_state.h"
#include "turns/pacer.h"

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;
using Verb = Command::Verb;

constexpr auto time_to_drain = 30s;

std::optional<Reply> reply_within(const Client& client, std::chrono::milliseconds most) {
  const auto stopped = [&] { return run_state(static_cast<std::uint64_t>(client.pid())) == RunState::stopped; };
  try {
    // A tracer such as strace stops a running process for a moment at each system call.
    for (int looks = 0; looks < 10; ++looks) {
      if (const std::optional<Reply> reply = client.receive(most); reply || !stopped()) return reply;
    }
    throw Error{Code::wrong_state, "a signal or a debugger has stopped it. Continue it first"};
  } catch (const Error& error) {
    throw Error{error.code(), "pid ", client.pid(), ": ", error.what()};
  }
}

Reply await_reply(const Client& client, const Interrupt& interrupt) {
  for (;; interrupt()) {
    if (const std::optional<Reply> reply = reply_within(client, 50ms)) return *reply;
  }
}

Reply ask(const Client& client, const Command& command, const Interrupt& interrupt) {
  client.send(command);
  return await_reply(client, interrupt);
}

Client connect_to(int pid) {
  std::optional<Client> client = Client::connect(pid);
  if (!client) throw Error{Code::unavailable, "pid ", pid, ": it has ended"};
  return std::move(*client);
}

Paged describe(const Client& client, const Reply& reply) {
  return {client.pid(), reply.out, reply.resident, reply.paused != 0, reply.released != 0};
}

/// A kernel of one may be waiting for work that another holds back, so those that have drained go on a little.
void drain(std::span<const Client> clients, const Interrupt& interrupt) {
  struct Rank {
    const Client* client;
    Time since;  // Its last step, or the end of that step's work.
    Drained drained = Drained::no;
    Pacer pacer{};
  };
  const Time began = Clock::now();
  std::vector<Rank> ranks;
  for (const Client& client : clients) ranks.push_back({&client, began});
  for (;; std::this_thread::sleep_for(1ms)) {
    interrupt();
    const Rank* slowest = nullptr;
    for (Rank& rank : ranks) {
      const Drained drained = ask(*rank.client, {.verb = Verb::hold}, interrupt).drained;
      if (std::exchange(rank.drained, drained) == Drained::no && drained != Drained::no) rank.since = Clock::now();
      if (drained == Drained::no && (slowest == nullptr || rank.since < slowest->since)) slowest = &rank;
    }
    if (slowest == nullptr) return;
    const Time now = Clock::now();
    if (now > began + time_to_drain) {
      throw Error{Code::timed_out,        "pid ",
                  slowest->client->pid(), ": its GPU work or graph capture did not end in ",
                  time_to_drain.count(),  " s. If it waits for other processes, name them too"};
    }
    for (Rank& rank : ranks) {
      const int calls =
          rank.drained == Drained::with_calls_waiting ? rank.pacer.calls(rank.since, slowest->since, now) : 0;
      if (calls == 0) continue;
      ask(*rank.client, {.verb = Verb::step, .amount = static_cast<std::uint64_t>(calls)}, interrupt);
      rank.since = now;
      rank.drained = Drained::no;
    }
  }
}

}  // namespace

std::optional<Paged> look_at(int pid, const Interrupt& interrupt) {
  const std::optional<Client> client = Client::connect(pid);
  return client ? std::optional{describe(*client, ask(*client, {.verb = Verb::look}, interrupt))} : std::nullopt;
}

std::vector<Paged> pause_processes(std::span<const int> pids, Command how, const Interrupt& interrupt) {
  std::vector<Client> clients;
  std::vector<int> were_running;
  for (const int pid : pids) {
    const Client& client = clients.emplace_back(connect_to(pid));
    if (ask(client, {.verb = Verb::look}, interrupt).paused == 0) were_running.push_back(pid);
  }
  drain(clients, interrupt);
  how.verb = Verb::pause;
  for (const Client& client : clients) client.send(how);
  std::vector<Paged> paged;
  try {
    for (const Client& client : clients) paged.push_back(describe(client, await_reply(client, interrupt)));
  } catch (...) {
    clients.clear();  // That undoes the pauses that are under way, and this those that have finished.
    for (const int pid : were_running) attempt([pid] { ask(connect_to(pid), {.verb = Verb::unpause}, [] {}); });
    throw;
  }
  return paged;
}

void resume_processes(std::span<const int> pids, double seconds, const Interrupt& interrupt) {
  constexpr double longest_ms = 1e12;
  const auto patience = static_cast<std::uint64_t>(std::min(seconds * 1000, longest_ms));
  std::vector<Client> clients;
  for (const int pid : pids) clients.emplace_back(connect_to(pid)).send({.verb = Verb::resume, .amount = patience});
  for (std::vector<bool> ready(clients.size()); std::ranges::count(ready, false) != 0; interrupt()) {
    for (std::size_t index = 0; index < clients.size(); ++index) {
      if (ready[index]) {
        ask(clients[index], {.verb = Verb::look}, interrupt);  // Or it would take this process for stopped.
      } else {
        ready[index] = reply_within(clients[index], 50ms).has_value();
      }
    }
  }
  for (const Client& client : clients) client.send({.verb = Verb::unpause});
  for (const Client& client : clients) await_reply(client, [] {});
}

}  // namespace pagewell::turns
