// Keeps dropped mappings for a moment. A stream of small tensors comes from the same few pages, and mapping one costs
// more than all the rest of receiving a tensor.
#include <pthread.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "heap/registry.h"
#include "share/channel.h"
#include "share/share.h"
#include "share/support.h"

namespace pagewell::share {
namespace {

using namespace std::chrono_literals;

constexpr auto linger_time = 100ms;
constexpr std::size_t most_lingering = 128;
/// The owner cannot reuse the block meanwhile, and a large one leaves no room on its pages for the next.
constexpr Bytes largest_lingering = 8_MiB;

struct Lingering {
  std::mutex mutex;
  std::map<std::shared_ptr<const Attachment>, Clock::time_point> deadlines;
  bool timer_runs = false;
  std::mutex unmapping;  // The exit waits for it, since no driver may be called afterwards.
  bool exiting = false;
};

Lingering* lingering = new Lingering;  // NOLINT(cert-err58-cpp): never destroyed.

// A child has no timer and none of the loans, and the locks may be held.
[[maybe_unused]] const bool fork_handler = pthread_atfork(nullptr, nullptr, [] { lingering = new Lingering; }) == 0;

bool capturing(const Attachment& attachment) {
  return !find_heap(attachment.buffers.front().device)->between_captures([] {});
}

void run_timer(Lingering& state) {
  for (bool more = true; more;) {
    std::this_thread::sleep_for(linger_time / 5);
    const std::scoped_lock unmapping{state.unmapping};
    if (state.exiting) return;
    decltype(state.deadlines) expired;  // Destroyed after the next lock is released.
    const std::scoped_lock lock{state.mutex};
    for (auto next = state.deadlines.begin(); next != state.deadlines.end();) {
      if (const auto entry = next++; entry->second <= Clock::now() && !capturing(*entry->first)) {
        expired.insert(state.deadlines.extract(entry));
      }
    }
    more = state.timer_runs = !state.deadlines.empty();
  }
}

void stop_timer() {
  const std::scoped_lock unmapping{lingering->unmapping};
  lingering->exiting = true;
}

}  // namespace

void keep_briefly(const std::shared_ptr<const Attachment>& attachment) noexcept {
  if (attachment->buffers.front().range.size > largest_lingering) return;
  Lingering& state = *lingering;
  attempt([&] {
    [[maybe_unused]] static const int once = std::atexit(stop_timer);
    const std::scoped_lock lock{state.mutex};
    if (state.deadlines.size() == most_lingering && !state.deadlines.contains(attachment)) return;
    if (!state.timer_runs) start_thread([&state] { run_timer(state); });
    state.timer_runs = true;
    state.deadlines[attachment] = Clock::now() + linger_time;
  });
}

}  // namespace pagewell::share
