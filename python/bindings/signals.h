// Long calls and Python's signal handlers. Call these functions without the GIL.
#pragma once

#include <functional>

#include "runtime/waiting.h"

namespace pagewell::bindings {

/// On the main thread alone. It throws what a handler raises.
void run_signal_handlers();

/// For a wait that runs the handlers between its tries, and ends if one raises.
ledger::Deadline interruptible(double seconds);

/// Runs `transaction`, which calls its argument wherever it can still be undone, and undoes itself if that throws.
///
/// If a signal has arrived by then, it is undone before the handler runs. So the handler sees memory as it was, and may
/// call pagewell. If the handler returns, the transaction starts again. A later signal is left pending.
void all_or_nothing(const std::function<void(const std::function<void()>& checkpoint)>& transaction);

}  // namespace pagewell::bindings
