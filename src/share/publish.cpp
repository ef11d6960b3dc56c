// The process's one server: its thread, and what becomes of it at a pause, a fork and the exit.
#include <pthread.h>

#include <cstdlib>
#include <set>
#include <thread>

#include "base/threads.h"
#include "heap/registry.h"
#include "region/current.h"
#include "region/regions.h"
#include "share/server.h"
#include "share/support.h"

namespace pagewell::share {
namespace {

using namespace std::chrono_literals;

// All trivially destructible, so that they still work while the process exits.
std::mutex mutex;  // Comes before the heaps' locks.
std::atomic<Server*> running{nullptr};
std::atomic<std::uint64_t> offers_made{0};

void run(Server& server) {
  for (;;) {
    Server::Wait wait{.sockets = {}, .milliseconds = 100};
    const auto work = [&] {
      const std::scoped_lock lock{mutex};
      attempt([&] { wait = server.work(); });
    };
    if (!unless_exiting(work)) return;
    poll(wait.sockets.data(), wait.sockets.size(), wait.milliseconds);
  }
}

/// A pause should not be refused in the name of a receiver that has died, or whose mapping only lingers.
void settle(std::span<const RegionId> regions) {
  for (const auto start = Clock::now(); Clock::now() < start + 30s; std::this_thread::sleep_for(1ms)) {
    const std::scoped_lock lock{mutex};
    Server* const server = running;
    if (server == nullptr) return;
    // Only time tells a mapping that lingers from one in use.
    if (!server->settle() && (Clock::now() > start + 2s || !server->lends_by_token(regions))) return;
  }
}

void leave() {
  stop_threads();
  const std::scoped_lock lock{mutex};
  if (running != nullptr) running.load()->leave();
}

Server& server() {
  if (Server* const server = running) return *server;
  const std::scoped_lock lock{mutex};
  if (running == nullptr) {
    auto made = std::make_unique<Server>();
    start_thread("pagewell-share", [&server = *made](const std::stop_token& /*stop*/) { run(server); }).detach();
    running = made.release();
    process_regions().before_pause(settle);
    (void)std::atexit(leave);
  }
  return *running;
}

[[maybe_unused]] const bool fork_handlers = [] {
  guard_heaps_against_fork();
  const auto in_child = [] {
    delete running.exchange(nullptr);  // Its leases end. Its descriptors and shared pages have gone already.
    mutex.unlock();
  };
  return pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, in_child) == 0;
}();

/// The block as it is now. The lease has already ended.
std::optional<Lease> look_up(Device device, Address address) {
  Heap* const heap = find_heap(device);
  std::optional<Lease> lease = heap != nullptr ? heap->lease(address, "this process") : std::nullopt;
  if (!lease) return std::nullopt;
  heap->end_lease(lease->id);
  heap->driver().sharer();  // Not every driver has one.
  return lease;
}

}  // namespace

OfferId publish(const std::string& name, std::span<const Buffer> buffers, std::string note, bool writable) {
  return explained(concat("publish ", in_quotes(name)), [&] {
    check_name(name);
    if (buffers.size() > most_buffers || note.size() > raw(longest_note)) {
      throw Error{Code::invalid_argument, "an offer takes up to ",
                  most_buffers,           " buffers and a description of ",
                  longest_note,           ". Split it"};
    }
    const OfferId id{++offers_made};
    Offer offer{.id = id, .places = {}, .note = std::move(note), .writable = writable};
    std::set<Heap*> heaps;
    for (const auto& [device, range] : buffers) {
      const std::optional<Lease> lease = look_up(device, range.start);
      if (!lease || range.size > lease->block.address + lease->block.size - range.start) {
        throw Error{Code::invalid_argument, concat("the ", range.size, " at ", range.start,
                                                   " are not in one live block of the heap. Publish a copy")};
      }
      offer.places.push_back({.device = device, .range = range, .serial = lease->serial});
      heaps.insert(find_heap(device));
    }
    for (Heap* heap : heaps) {
      if (!wait_for_device(*heap)) throw Error{Code::wrong_state, "a graph is being captured. Publish afterwards"};
    }
    Server& started = server();
    const std::scoped_lock lock{mutex};
    started.add(name, std::move(offer));
    return id;
  });
}

void withdraw(OfferId offer) {
  const std::scoped_lock lock{mutex};
  if (running != nullptr) running.load()->remove(offer);
}

std::optional<Token> token_for(Device device, Address address) {
  return explained("share memory", [&]() -> std::optional<Token> {
    const std::optional<Lease> lease = look_up(device, address);
    if (!lease) return std::nullopt;
    const Place place{.device = device, .range = {lease->block.address, lease->block.size}, .serial = lease->serial};
    const Server& started = server();
    return Token{.process = started.id(),
                 .place = started.sealed(place),
                 .pages = lease->range,
                 .segment = lease->pages.empty()};
  });
}

}  // namespace pagewell::share
