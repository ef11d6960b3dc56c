#pragma once

#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "base/error.h"
#include "conformance.h"

namespace pagewell::conformance {

/// What rigs share that use a vendor's library by themselves, with no code of the driver under test.
class VendorRig : public Rig {
 public:
  [[nodiscard]] bool may_exhaust() const final { return may_exhaust_; }
  [[nodiscard]] bool has_memory() const final { return true; }
  [[nodiscard]] bool queues_work() const final { return true; }
  void resume() final { stalled_ = false; }

 protected:
  /// `library` is from `dlopen`.
  VendorRig(void* library, bool may_exhaust) : library_{library}, may_exhaust_{may_exhaust} {
    if (library_ == nullptr) throw Error{Code::unavailable, "cannot load the vendor's library: ", dlerror()};
  }

  /// The argument for `wait_for_resume`.
  void* begin_stall() {
    stalled_ = true;
    return &stalled_;
  }

  /// Gives up in the end, so that a driver that wrongly waits fails its check rather than hangs.
  static void wait_for_resume(void* stalled) {
    using namespace std::chrono_literals;
    const auto deadline = std::chrono::steady_clock::now() + 3s;
    while (*static_cast<std::atomic<bool>*>(stalled) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
    std::this_thread::sleep_for(50ms);
  }

  template <class... Arguments>
  int status(const char* name, Arguments... arguments) const {
    void* const symbol = dlsym(library_, name);
    if (symbol == nullptr) throw Error{Code::driver, "the vendor's library has no ", name};
    return reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...);
  }

  template <class... Arguments>
  void check(const char* name, Arguments... arguments) const {
    if (const int error = status(name, arguments...)) throw Error{Code::driver, name, " failed with error ", error};
  }

 private:
  void* library_;
  bool may_exhaust_;
  std::atomic<bool> stalled_ = false;
};

}  // namespace pagewell::conformance
