// Who this process is, and whether another is running.
#pragma once

#include <cstdint>
#include <string_view>

#include "ledger/ledger_file.h"

namespace pagewell::ledger {

/// Random and never zero, for `Claim::process` and `Claim::group`.
std::uint64_t new_identity();

/// This process's own, which a fork renews.
std::uint64_t process_identity();

/// Zero if it is unknown.
std::uint64_t own_pid_namespace();

/// A claim to nothing, which says who this process is.
Claim first_claim(std::uint64_t process, Bytes total, std::string_view name);

/// The time that a running process may take from one heartbeat to the next, and to give its idle pages back.
inline constexpr std::chrono::milliseconds heartbeat_interval{500};
inline constexpr std::chrono::milliseconds time_to_answer{2000};

/// Whether the system says that a signal or a debugger has stopped `other`. It cannot say so of another container.
bool is_stopped(const Claim& other, const Claim& mine);

/// Whether `other` is stopped or has missed its heartbeat, so that waiting for it is in vain. A mistake costs it its
/// place in a queue, or its chance to answer. It never decides who holds what.
bool is_unresponsive(const Claim& other, const Claim& mine, const LedgerFile& file);

}  // namespace pagewell::ledger
