// Who goes next, and who makes room. No files and no clock: every process draws the same conclusions from one board.
//
// Commands wait in the order of their places. On each device the first of them gives orders: to those that have been
// idle longest, and then to busy ones whose slice has ended.
#pragma once

#include <span>
#include <vector>

#include "turns/standing.h"

namespace pagewell::turns {

enum class Liveness : std::uint8_t {
  responsive,
  silent,   // A signal or a debugger has stopped it.
  leaving,  // It has just ended, and the driver may still have its memory.
};

struct Neighbour {
  Standing standing;
  Liveness liveness = Liveness::responsive;
};

/// One device, for a process that waits.
struct Outlook {
  Bytes ours{};   // What its command wants.
  Bytes ahead{};  // What the commands before it want.

  // The other commands' movable memory, by when it could be had.
  Bytes now{};
  Bytes later{};
  Bytes stuck{};
  Bytes leaving{};

  bool any_running = false;
  bool fresh = true;             // All who run have written since it began to wait.
  std::vector<Order> sources{};  // Those of `now`, in the order of choice, each with all that it has.

  [[nodiscard]] Bytes coming() const { return now + later + leaving; }
  /// Just enough for `amount`, or else all of `now`.
  [[nodiscard]] std::vector<Order> orders(Bytes amount) const;
};

Outlook outlook_for(const Standing& mine, std::span<const Neighbour> others, DeviceKey device, Time waiting_since,
                    Time now);

/// The responsive others of a process's command.
struct Kin {
  bool ordered = false;  // Another command wants memory from the process or from one of them.
  bool any_stopping = false;
  bool any_refusing = false;
  bool all_drained = true;
  bool any_stopped = false;
  bool any_out = false;
  std::optional<Time> at_work_since;  // Of the one that has been trying to drain for longest.
  const Standing* first_waiting = nullptr;
};

Kin kin_of(const Standing& mine, std::span<const Neighbour> others, Time now);
/// The lowest level that any other command has ordered for the process.
std::optional<Bytes> ordered_level(const Standing& mine, std::span<const Neighbour> others, DeviceKey device);

}  // namespace pagewell::turns
