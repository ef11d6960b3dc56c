#include "signals.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <bitset>
#include <csignal>
#include <ctime>
#include <tuple>

#include "parts.h"

namespace pagewell::bindings {
namespace {

using Signals = std::bitset<256>;

/// Only the main thread handles signals, and another must not take the GIL while Python shuts down.
bool handles_signals() { return gettid() == getpid(); }

void run_handlers() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error{};
}

/// `signal.set_wakeup_fd`, whose C function Python 3.10 does not export. Returns the earlier descriptor, or -1 if there
/// was none or Python refuses. It runs no Python code, and so no handler.
int set_wakeup_descriptor(int descriptor) noexcept {
  const nb::gil_scoped_acquire locked;
  const nb::object module = nb::steal(PyImport_ImportModule("_signal"));
  const nb::object earlier =
      nb::steal(module.is_valid() ? PyObject_CallMethod(module.ptr(), "set_wakeup_fd", "i", descriptor) : nullptr);
  PyErr_Clear();
  return earlier.is_valid() ? static_cast<int>(PyLong_AsLong(earlier.ptr())) : -1;
}

/// Sees the signals that have Python handlers, through Python's wake-up descriptor. A checkpoint cannot ask Python: it
/// holds locks for which a thread with the GIL may be waiting, in `fork`.
class SignalWatch {
 public:
  /// With no descriptor to spare it sees nothing, and every signal waits for the end.
  SignalWatch() {
    if (pipe2(ends_.data(), O_NONBLOCK | O_CLOEXEC) == 0) earlier_ = set_wakeup_descriptor(ends_[1]);
  }
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch() { stop(); }

  void stop() noexcept {
    if (ends_[0] < 0) return;
    if (set_wakeup_descriptor(earlier_) < 0) set_wakeup_descriptor(-1);  // The earlier one may have been closed.
    arrived();
    for (int& end : ends_) close(std::exchange(end, -1));
  }

  const Signals& arrived() {
    for (unsigned char number = 0; ends_[0] >= 0 && read(ends_[0], &number, 1) == 1;) {
      arrived_.set(number);
      // An event loop learns of its signals in this way alone. If its pipe is full, it will wake anyway.
      if (earlier_ >= 0) std::ignore = write(earlier_, &number, 1);
    }
    return arrived_;
  }

 private:
  std::array<int, 2> ends_{-1, -1};
  int earlier_ = -1;
  Signals arrived_;
};

/// Python looks for pending signals after a call of a C function, not before. If the program's next statement is a long
/// sleep or read, one that came during our call would wait for its end. So a timer interrupts such calls, with a signal
/// that is otherwise ignored, until Python has looked.
void interrupt_until_handled() {
  constexpr timespec period{.tv_sec = 0, .tv_nsec = 20'000'000};
  static timer_t timer{};
  struct sigaction action{};
  if (sigaction(SIGURG, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;  // Ours, or the program's.
  sigevent event{};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = SIGURG;
  event._sigev_un._tid = gettid();
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0) return;

  static constexpr void (*do_nothing)(int) = [](int) {};
  const auto stop = [](void*) {
    timer_delete(timer);
    struct sigaction now{};
    if (sigaction(SIGURG, nullptr, &now) == 0 && now.sa_handler == do_nothing) std::ignore = signal(SIGURG, SIG_DFL);
    return 0;
  };
  action.sa_handler = do_nothing;
  action.sa_flags = 0;  // No SA_RESTART.
  sigaction(SIGURG, &action, nullptr);
  const itimerspec often{period, period};
  timer_settime(timer, 0, &often, nullptr);
  const nb::gil_scoped_acquire locked;
  if (Py_AddPendingCall(stop, nullptr) != 0) stop(nullptr);
}

struct Interrupted : std::exception {};

}  // namespace

void run_signal_handlers() {
  if (handles_signals()) run_handlers();
}

ledger::Deadline interruptible(double seconds) { return ledger::Deadline{seconds, run_signal_handlers}; }

void all_or_nothing(const std::function<void(const std::function<void()>& checkpoint)>& transaction) {
  if (!handles_signals()) {
    transaction({});
    return;
  }
  // A signal interrupts only once, or a profiler's timer would never let the transaction finish.
  for (Signals handled;;) {
    run_handlers();
    SignalWatch watch;
    run_handlers();  // For a signal that came just before the watch began.
    try {
      transaction([&] {
        if ((watch.arrived() & ~handled).any()) throw Interrupted{};
      });
      watch.stop();
      if (watch.arrived().any()) interrupt_until_handled();
      return;
    } catch (const Interrupted&) {
      handled |= watch.arrived();
    }
  }
}

}  // namespace pagewell::bindings
