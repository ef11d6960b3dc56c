// Waiting on the host for something that sends no notice: a peer's flag, or the device's.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace pagewell::ep {

using Clock = std::chrono::steady_clock;

/// Spins for as long as `eager`, and then adds about an eighth to the wait.
inline void back_off(std::chrono::nanoseconds waited, std::chrono::nanoseconds eager) {
  using namespace std::chrono_literals;
  if (waited > eager) std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 8, 50us, 2ms));
}

/// Asks `done(waited)` until it says yes, or `patience` has passed since `began`.
template <class Done>
bool poll(Clock::time_point began, std::chrono::nanoseconds patience, const Done& done) {
  for (;;) {
    const std::chrono::nanoseconds waited = Clock::now() - began;
    if (done(waited)) return true;
    if (waited > patience) return false;
    std::this_thread::yield();
    back_off(waited, std::chrono::milliseconds{5});  // The GPU may be idle meanwhile.
  }
}

}  // namespace pagewell::ep
