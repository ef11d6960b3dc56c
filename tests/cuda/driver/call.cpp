#include "call.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <utility>

namespace cuda_double {
namespace {

struct Refusal {
  CUresult result;
};

// The double's state is never destroyed, since calls may come while the process exits.
std::mutex one_lock;
auto& changed = *new std::condition_variable_any;
std::atomic<pid_t> started_in{0};
std::atomic<bool> has_shut_down{false};
auto& armed_name = *new std::string;
int armed_signal = 0;

}  // namespace

CUresult call(const std::function<void()>& body, std::source_location caller) {
  if (started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  if (has_shut_down) return CUDA_ERROR_DEINITIALIZED;
  const std::scoped_lock lock{one_lock};
  if (armed_signal != 0 && std::string_view{caller.function_name()}.find(armed_name) != std::string_view::npos) {
    kill(getpid(), std::exchange(armed_signal, 0));
  }
  changed.notify_all();  // Waiters look again once this call has ended.
  try {
    body();
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
  return CUDA_SUCCESS;
}

void require(bool condition, CUresult refusal) {
  if (!condition) throw Refusal{refusal};
}

void forbid_unless(bool condition, const char* misuse) {
  if (condition) return;
  std::fprintf(stderr, "The CUDA double was misused: %s.\n", misuse);
  std::abort();
}

void wait_until(const std::function<bool()>& condition) { changed.wait(one_lock, condition); }

void shut_down() { has_shut_down = true; }

bool has_fault(std::string_view fault) {
  const char* const faults = std::getenv("DOUBLE_FAULT");
  return faults != nullptr &&
         ("," + std::string{faults} + ",").find("," + std::string{fault} + ",") != std::string::npos;
}

}  // namespace cuda_double

void double_signal_at(const char* name, int signal) {
  using namespace cuda_double;
  call([&] {
    armed_name = name;
    armed_signal = signal;
  });
}

CUresult cuInit(unsigned flags) {
  using namespace cuda_double;
  if (const char* const log = std::getenv("DOUBLE_LOG")) close(creat(log, 0600));
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (has_fault("start")) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && *visible == '\0') return CUDA_ERROR_NO_DEVICE;
  pid_t nobody = 0;
  started_in.compare_exchange_strong(nobody, getpid());  // A child forked after this can never start.
  return call([] {});
}
