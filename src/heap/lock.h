#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace pagewell {

/// The heap's lock. `std::mutex` pays for an atomic operation to unlock as well, so as to wake waiters, and that is a
/// tenth of an allocation. Here waiters poll: a holder needs it for nanoseconds, or for a driver call's milliseconds.
class Lock {
 public:
  bool try_lock() noexcept { return !held_.exchange(true, std::memory_order_acquire); }
  void lock() noexcept {
    if (!try_lock()) [[unlikely]] {
      wait();
    }
  }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void wait() noexcept {
    constexpr int spins = 2000;
    constexpr int short_naps = 200;
    using namespace std::chrono_literals;
    for (int naps = 0;; naps += naps < short_naps ? 1 : 0) {
      for (int spin = 0; spin < spins; ++spin) {
        if (!held_.load(std::memory_order_relaxed) && try_lock()) return;
      }
      std::this_thread::sleep_for(naps < short_naps ? 10us : 500us);
    }
  }

  std::atomic<bool> held_{false};
};

struct HeapState;

/// The same, but whoever takes it finds no frees waiting in the heap's backlog.
class StateLock {
 public:
  explicit StateLock(HeapState& heap) : heap_{&heap} {}

  bool try_lock() noexcept {
    if (!bare.try_lock()) return false;
    catch_up();
    return true;
  }
  void lock() noexcept {
    bare.lock();
    catch_up();
  }
  void unlock() noexcept { bare.unlock(); }

  /// For a holder of `bare`.
  void catch_up() noexcept;

  Lock bare;

 private:
  HeapState* heap_;
};

}  // namespace pagewell
