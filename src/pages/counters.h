// What a heap tells its budget as it happens, so that it is known even if the process ends a moment later.
#pragma once

#include <chrono>
#include <cstdint>

#include "base/units.h"

namespace pagewell {

/// The ledger stores it as it is, so a change here needs a new `ledger::layout_version`.
struct Counters {
  std::uint64_t out_of_memory_errors = 0;
  std::uint64_t pauses = 0;
  std::uint64_t resumes = 0;
  std::chrono::nanoseconds pause_time{};  // Spent in moving, with the wait for the device.
  std::chrono::nanoseconds resume_time{};
  Bytes moved_out{};                     // Pages taken from under blocks.
  Bytes moved_in{};                      // Pages put back, by a resume, an unspill or a turn.
  std::uint64_t switches = 0;            // Times that the process came back after it was paged out for another.
  std::chrono::nanoseconds wait_time{};  // Spent in waiting for a turn, with the paging in.

  Counters& operator+=(const Counters& more) {
    out_of_memory_errors += more.out_of_memory_errors;
    pauses += more.pauses;
    resumes += more.resumes;
    pause_time += more.pause_time;
    resume_time += more.resume_time;
    moved_out += more.moved_out;
    moved_in += more.moved_in;
    switches += more.switches;
    wait_time += more.wait_time;
    return *this;
  }
  friend bool operator==(const Counters&, const Counters&) = default;
};

}  // namespace pagewell
