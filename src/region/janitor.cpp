#include "region/janitor.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>

namespace pagewell::janitor {
namespace {

std::atomic<bool> closed{false};

struct Chores {
  std::mutex mutex;
  std::condition_variable stopped;
  std::deque<std::function<bool()>> queue;
  bool working = false;
};

Chores& chores() {
  static Chores* const all = [] {
    pthread_atfork(nullptr, nullptr, [] { closed = true; });
    (void)std::atexit([] {
      if (closed.exchange(true)) return;
      std::unique_lock lock{chores().mutex};
      chores().stopped.wait(lock, [] { return !chores().working; });
    });
    return new Chores;
  }();
  return *all;
}

void work() {
  Chores& all = chores();
  std::unique_lock lock{all.mutex};
  while (!all.queue.empty() && !closed) {
    std::function<bool()> chore = std::move(all.queue.front());
    all.queue.pop_front();
    lock.unlock();
    while (!closed && !chore()) std::this_thread::sleep_for(std::chrono::milliseconds{1});
    chore = nullptr;
    lock.lock();
  }
  all.working = false;
  all.stopped.notify_all();
}

}  // namespace

void add(std::function<bool()> chore) {
  if (closed) return;
  Chores& all = chores();
  const std::scoped_lock lock{all.mutex};
  all.queue.push_back(std::move(chore));
  if (all.working) return;
  std::thread{work}.detach();
  all.working = true;
}

void settle() {
  if (closed) return;
  Chores& all = chores();
  std::unique_lock lock{all.mutex};
  if (!all.working && !all.queue.empty()) {  // No thread could be started.
    all.working = true;
    lock.unlock();
    work();
    return;
  }
  all.stopped.wait(lock, [&] { return !all.working; });
}

}  // namespace pagewell::janitor
