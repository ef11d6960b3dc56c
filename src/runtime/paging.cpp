#include "runtime/paging.h"

#include <cstdlib>

#include "base/environment.h"
#include "base/fork.h"
#include "base/host_memory.h"
#include "base/size_text.h"
#include "base/text.h"
#include "base/threads.h"
#include "runtime/runtime.h"
#include "turns/scheduler.h"

namespace pagewell {
namespace {

using turns::Scheduler;

/// `pagewell run` sets the variable to a random number, the same for all of a command's processes. Under one Jupyter
/// server, each notebook is a command of its own.
std::uint64_t command_in_environment() noexcept {
  const char* const command = std::getenv("PAGEWELL_RUN_TURNS");
  const char* const notebook = std::getenv("JPY_SESSION_NAME");
  if (command == nullptr) return 0;
  return raw(turns::key_of(notebook != nullptr ? notebook : "")) * raw(turns::key_of(command));  // Both are odd.
}

const std::uint64_t own_command = command_in_environment();  // A program may clear its environment later.

turns::Settings settings_in_environment() {
  turns::Settings settings{.command = own_command, .backup_folder = [] { return runtime().regions().backup_folder(); }};
  if (const std::string limit = environment_variable("PAGEWELL_SWAP_LIMIT"); !limit.empty()) {
    settings.host_limit = parse_amount(limit, "PAGEWELL_SWAP_LIMIT").of(host_memory().total);
  }
  // `run` has checked the option, and gives it in microseconds.
  if (const auto slice = std::strtoll(environment_variable("PAGEWELL_RUN_SLICE").c_str(), nullptr, 10); slice > 0) {
    settings.slice = std::chrono::microseconds{slice};
  }
  return settings;
}

struct Paging {
  Mutex mutex;
  std::atomic<Scheduler*> scheduler{nullptr};  // It is never destroyed.
  std::atomic<bool> has_heap{false};
};

Scheduler& scheduler() {
  auto& paging = process_local<Paging>();
  const MutexLock lock{paging.mutex};
  if (Scheduler* const running = paging.scheduler) return *running;
  auto made = std::make_unique<Scheduler>(settings_in_environment());
  start_thread("pagewell-turns", [&own = *made](const std::stop_token& /*stop*/) {
    for (std::chrono::microseconds pause{}; unless_exiting([&] { pause = own.tick(); });) own.rest(pause);
    own.end();
  }).detach();
  return *(paging.scheduler = made.release());
}

class DeviceTurns final : public Turns {
 public:
  /// `room` is as in `turns::Ask`.
  DeviceTurns(const std::string& uuid, std::function<Bytes()> room)
      : device_{turns::key_of(uuid)}, room_{std::move(room)} {}

  Grant await_room(Bytes least, Bytes wanted, bool may_borrow) override {
    return scheduler().await_room(
        {.device = device_, .least = least, .wanted = wanted, .may_borrow = may_borrow, .room = room_});
  }

 private:
  turns::DeviceKey device_;
  std::function<Bytes()> room_;
};

}  // namespace

bool takes_turns() { return own_command != 0; }

void enable_paging(Heap& heap, Budget& budget) {
  Watch* const watch = heap.driver().watch();
  if (watch == nullptr || watch->door() == nullptr) {
    if (!takes_turns() || heap.driver().capabilities().overcommits) return;
    throw Error{
        Code::unavailable, "cannot take turns on ", heap.driver().name(),
        ": that needs an NVIDIA driver for CUDA 12.5 or later, with the gate in front. Keep the LD_LIBRARY_PATH "
        "that `pagewell run` sets, update the driver, or run without --take-turns."};
  }
  try {
    scheduler();
  } catch (const std::system_error&) {
    if (takes_turns()) throw;
    return;  // With no thread to spare, the process only cannot be paused.
  }
  if (takes_turns()) {
    attempt([&] { heap.driver().copier().prepare(); });  // The device will be full when it is first needed.
    // Like the heap, it lasts as long as the process.
    heap.set_turns(new DeviceTurns{heap.driver().uuid(), [&heap] { return heap.pager().room(); }});
  }
  scheduler().add(heap, budget);
  process_local<Paging>().has_heap = true;
}

bool can_page_out() { return process_local<Paging>().has_heap; }

bool is_paused_until_used() {
  const Scheduler* const running = process_local<Paging>().scheduler;
  return running != nullptr && running->paused_until_used();
}

ledger::Activity process_activity() {
  const Scheduler* const running = process_local<Paging>().scheduler;
  return running != nullptr ? running->activity() : ledger::Activity::unknown;
}

void make_room_for_driver(int index, Bytes size, const std::function<bool()>& retry) {
  Heap* const heap = find_heap({DeviceKind::cuda, index});
  std::function<Bytes()> room;
  if (heap != nullptr) room = [heap] { return heap->driver().memory().free; };
  DeviceTurns turns{cuda_uuid(index), std::move(room)};
  const Bytes more = heap == nullptr ? 1280_MiB : heap->pager().headroom() + 64_MiB;  // The first is for a context.
  for (RoomSeeker seeker{&turns, false}; seeker.wait(std::max(size, 1_B), size + more) && !retry();) {
  }
}

DeviceMemory with_turns(int index, DeviceMemory whole) {
  if (!takes_turns()) return whole;
  const turns::DeviceKey device = turns::key_of(cuda_uuid(index));
  Bytes out{};
  for (const turns::Standing& one : turns::Board::glance()) {
    const turns::Holding holding = one.on(device);
    one.command == own_command ? out += holding.out : whole.free += holding.movable;
  }
  return {.free = std::min(excess(whole.free, out), whole.total), .total = whole.total};
}

}  // namespace pagewell
