// What one process says about itself on one device.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ledger/process_info.h"
#include "pages/stats.h"

namespace pagewell::ledger {

/// All that decides who may take what. It is stored as it is, so a change here needs a new `layout_version`.
struct Claim {
  std::uint64_t process = 0;  // Random, since a pid means nothing across containers.
  std::uint64_t group = 0;    // The processes of a group share one budget.
  std::uint64_t slot = 0;

  std::uint64_t pid = 0;  // As the process sees it.
  std::uint64_t pid_namespace = 0;
  std::array<char, 32> name{};  // For messages: the start of `ProcessInfo::name`, in ASCII.
  Bytes total{};                // Of the device.

  Bytes cap{};       // The most that the group may hold, or zero.
  Bytes reserved{};  // The cap again, or zero for a forked child, which draws on its parent's reservation.
  Bytes held{};
  Bytes external{};  // The part of `held` from a pool's own allocator, which may unmap it without a word.
  Bytes paused{};
  Bytes lent{};   // The part of the reservation that others may use for now.
  Bytes floor{};  // Counts as held, while a resume takes what it was granted.

  std::uint64_t has_regions = 0;  // One once it has had any, so that it may lend its share some day.

  // While it waits to resume. Tickets rise with time, and zero is none.
  std::uint64_t ticket = 0;
  Bytes wanted_floor{};
  Bytes wanted_lent{};
  Bytes idle{};

  std::uint64_t answers = 0;  // Times that it has given idle pages back when asked.
  std::uint64_t asking = 0;   // How many of its threads wait for neighbours to do so. It then has none to give.

  /// A process that died while it lent part of a shared budget leaves its `group`, `slot` and `lent` behind. Otherwise
  /// the rest of its group would have the share again while the borrower still has it.
  [[nodiscard]] bool is_bare_loan() const { return process == 0; }
  /// Whether other processes have to leave memory for this one.
  [[nodiscard]] bool restricts_others() const { return reserved != 0_B || floor != 0_B; }
  [[nodiscard]] std::string program() const { return {name.begin(), std::ranges::find(name, '\0')}; }
  friend bool operator==(const Claim&, const Claim&) = default;
};

/// Memory that a process has mapped and whose owner has ended. Several processes may list the same.
struct OrphanedRange {
  std::uint64_t owner = 0;
  Range range;  // At the owner's addresses.

  friend bool operator==(const OrphanedRange&, const OrphanedRange&) = default;
};

/// Only the gate can tell.
enum class Activity : std::uint8_t { unknown, running, idle, waiting, paged_out, paused };
inline constexpr std::array activity_names{"unknown", "running", "idle", "waiting", "paged out", "paused"};

/// What changes on the warm path. It is published a moment late, and no share depends on it.
struct Usage {
  Bytes live{};
  Bytes idle{};
  Bytes spilled{};
  std::map<std::string, RegionStats> tags;
  std::vector<OrphanedRange> orphans{};
  /// Device memory that other libraries in the process took from the driver, by the library's file name.
  std::map<std::string, Bytes> libraries{};

  // Since the process began.
  Bytes peak_live{};
  Bytes peak_held{};
  Bytes peak_spilled{};

  Bytes paged_out{};  // The claim counts it as paused.
  Activity activity = Activity::unknown;
  bool takes_turns = false;

  ProcessInfo info{};  // `Member` fills it in.
};

}  // namespace pagewell::ledger
