// Holds calls back while pages move. The gate has one for the calls that queue work, and each heap one for its own.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

#include "base/mutex.h"

namespace pagewell {

/// A barrier as the thread that shuts it sees it. It is an interface so that each library runs its own code.
///
/// A thread that waits may hold any lock of the program's, such as Python's. So whoever shuts it takes none of those
/// until it is open again.
class Door {
 public:
  /// Holds new calls. False if it was shut already.
  virtual bool shut() noexcept = 0;
  /// Lets that many more calls through while it stays shut.
  virtual void admit(int calls) noexcept = 0;
  virtual void open() noexcept = 0;
  /// Every call fails from now on, since the pages will never come back.
  virtual void abandon() noexcept = 0;

  /// Whether no call is under way.
  [[nodiscard]] virtual bool quiet() const noexcept = 0;
  /// Whether any call waits.
  [[nodiscard]] virtual bool wanted() const noexcept = 0;
  /// Whether any call has come through since the last time that this was asked.
  virtual bool take_used() noexcept = 0;

  /// Shuts it and waits until it is quiet. A call under way may be waiting for a kernel that needs the work which is
  /// held back, so this gives up in time and opens again. It also fails if another thread keeps it shut for that long.
  bool close(std::chrono::microseconds patience) noexcept {
    const Clock::time_point deadline = Clock::now() + patience;
    if (!wait_until(deadline, [this] { return shut(); })) return false;
    if (wait_until(deadline, [this] { return quiet(); })) return true;
    open();
    return false;
  }

 protected:
  using Clock = std::chrono::steady_clock;

  Door() = default;
  ~Door() = default;

  /// It polls, so that a call pays for no notification.
  template <class Condition>
  static bool wait_until(Clock::time_point deadline, const Condition& condition) {
    for (; !condition(); std::this_thread::sleep_for(std::chrono::microseconds{20})) {
      if (Clock::now() >= deadline) return false;
    }
    return true;
  }
};

class Barrier final : public Door {
 public:
  struct Abandoned : std::runtime_error {
    Abandoned() : std::runtime_error{"this process's GPU memory was paged out, and cannot come back"} {}
  };

  /// One call on its way.
  class Pass {
   public:
    /// Waits while the barrier is shut, or throws `Abandoned`.
    explicit Pass(Barrier& barrier) : count_{barrier.try_enter()} {
      if (count_ == nullptr) [[unlikely]] {
        count_ = barrier.wait_to_enter();
      }
      if (!barrier.used_.load(std::memory_order_relaxed)) barrier.used_.store(true, std::memory_order_relaxed);
    }
    /// For a chore that the program did not ask for. It is empty if the barrier is shut.
    Pass(Barrier& barrier, std::try_to_lock_t /*unless_shut*/) : count_{barrier.try_enter()} {}
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass() {
      if (count_ != nullptr) --*count_;
    }
    explicit operator bool() const { return count_ != nullptr; }

   private:
    std::atomic<int>* count_;
  };

  bool shut() noexcept override { return !shut_.exchange(true); }

  void admit(int calls) noexcept override {
    tickets_ = calls;
    if (calls > 0) wake();
  }

  void open() noexcept override {
    if (abandoned_) return;
    tickets_ = 0;
    shut_ = false;
    wake();
  }

  void abandon() noexcept override {
    abandoned_ = shut_ = true;
    tickets_ = 0;
    wake();
  }

  [[nodiscard]] bool is_shut() const { return shut_; }
  [[nodiscard]] bool quiet() const noexcept override { return inside_[0] == 0 && inside_[1] == 0; }
  [[nodiscard]] bool wanted() const noexcept override { return waiting_ != 0; }
  bool take_used() noexcept override { return used_.load(std::memory_order_relaxed) && used_.exchange(false); }

  /// Waits for the calls that are under way now, and holds none back.
  void await_calls(std::chrono::microseconds patience) {
    const Clock::time_point deadline = Clock::now() + patience;
    const MutexLock one_at_a_time{awaiting_};
    // New calls count on the other side, so a side drains however busy the program is. A call that was slow to count
    // itself may be on either.
    for (int sides = 0; sides < 2; ++sides) {
      const std::atomic<int>& count = inside_[side_.fetch_xor(1)];
      wait_until(deadline, [&] { return count == 0; });
    }
  }

 private:
  std::atomic<int>* try_enter() {
    std::atomic<int>& count = inside_[side_];
    ++count;
    if (!shut_) [[likely]] {
      return &count;
    }
    --count;
    return nullptr;
  }

  [[gnu::noinline]] std::atomic<int>* wait_to_enter() {
    ++waiting_;
    std::atomic<int>* count = nullptr;
    for (int seen = wakings_; count == nullptr && !abandoned_; seen = wakings_) {
      count = &inside_[side_];
      ++*count;  // Before the ticket, so that `quiet` after `admit(0)` misses no call.
      if (!shut_ || take_ticket()) break;
      --*count;
      count = nullptr;
      wakings_.wait(seen);
    }
    --waiting_;
    if (count == nullptr) throw Abandoned{};
    return count;
  }

  bool take_ticket() { return tickets_ > 0 && tickets_.fetch_sub(1) > 0; }

  void wake() {
    ++wakings_;
    wakings_.notify_all();
  }

  std::array<std::atomic<int>, 2> inside_{};
  std::atomic<std::size_t> side_{0};
  std::atomic<bool> shut_{false};
  std::atomic<bool> used_{false};
  std::atomic<bool> abandoned_{false};
  std::atomic<int> tickets_{0};
  std::atomic<int> waiting_{0};
  std::atomic<int> wakings_{0};
  Mutex awaiting_;
};

}  // namespace pagewell
