// Pauses and resumes whole processes from outside.
#pragma once

#include <functional>
#include <vector>

#include "turns/control.h"

namespace pagewell::turns {

struct Paged {
  int pid = 0;
  Bytes out{};
  Bytes resident{};  // The heap's pages that are on the devices.
  bool paused = false;
  bool released = false;
};

/// It runs while a call waits, and may throw.
using Interrupt = std::function<void()>;

/// Empty if the process cannot be paused, because it has no gate or has yet to use a GPU.
std::optional<Paged> look_at(int pid, const Interrupt& interrupt);

/// Stops the processes at one point of their work, and pages them out as `how` says. All or nothing.
std::vector<Paged> pause_processes(std::span<const int> pids, Command how, const Interrupt& interrupt);

/// Waits for up to `seconds` for room. None runs until all have their pages, and if it throws, all are still paused.
void resume_processes(std::span<const int> pids, double seconds, const Interrupt& interrupt);

}  // namespace pagewell::turns
