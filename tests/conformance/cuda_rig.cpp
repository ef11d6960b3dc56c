// Uses CUDA by itself, sharing no code with the driver under test.
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "base/error.h"
#include "conformance.h"
#include "driver/drivers.h"

namespace pagewell::conformance {
namespace {

using namespace std::chrono_literals;

constexpr unsigned non_blocking_stream = 1;  // CU_STREAM_NON_BLOCKING
constexpr int global_capture = 0;            // CU_STREAM_CAPTURE_MODE_GLOBAL, the strictest.

class CudaRig final : public Rig {
 public:
  explicit CudaRig(bool may_exhaust) : may_exhaust_{may_exhaust} {
    if (library_ == nullptr) throw Error{Code::unavailable, "cannot load libcuda.so.1"};
    int device = 0;
    if (status("cuInit", 0U) != 0 || status("cuDeviceGet", &device, 0) != 0) {
      throw Error{Code::unavailable, "there is no CUDA device"};
    }
    check("cuDevicePrimaryCtxRetain", &context_, device);
  }

  ~CudaRig() override {
    stalled_ = false;  // A failed check may have left work that reads it.
    attempt([&] { call("cuCtxSynchronize"); });
  }

  std::unique_ptr<Driver> open_driver() override { return open_cuda_driver(0); }
  [[nodiscard]] bool may_exhaust() const override { return may_exhaust_; }
  [[nodiscard]] bool has_memory() const override { return true; }
  [[nodiscard]] bool queues_work() const override { return true; }

  void fill(Range range, std::uint8_t value) override {
    const std::vector<std::uint8_t> bytes(raw(range.size), value);
    call("cuMemcpyHtoD_v2", raw(range.start), bytes.data(), bytes.size());
    call("cuCtxSynchronize");  // A copy from pageable memory returns once it is staged.
  }

  bool holds(Range range, std::uint8_t value) override {
    std::vector<std::uint8_t> bytes(raw(range.size));
    call("cuMemcpyDtoH_v2", bytes.data(), raw(range.start), bytes.size());
    return bytes == std::vector<std::uint8_t>(bytes.size(), value);
  }

  Stream create_stream() override {
    Stream stream{};
    call("cuStreamCreate", &stream, non_blocking_stream);
    return stream;
  }

  void destroy_stream(Stream stream) override { call("cuStreamDestroy_v2", stream); }

  void stall(Stream stream) override {
    stalled_ = true;
    call("cuLaunchHostFunc", stream, &wait_for_resume, &stalled_);
  }

  void resume() override { stalled_ = false; }

  void begin_capture(Stream stream) override { call("cuStreamBeginCapture_v2", stream, global_capture); }

  void end_capture(Stream stream) override {
    void* graph = nullptr;
    call("cuStreamEndCapture", stream, &graph);
    call("cuGraphDestroy", graph);
  }

 private:
  /// Gives up in the end, so that a driver that wrongly waits fails its check rather than hangs.
  static void wait_for_resume(void* stalled) {
    const auto deadline = std::chrono::steady_clock::now() + 3s;
    while (*static_cast<std::atomic<bool>*>(stalled) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
    std::this_thread::sleep_for(50ms);
  }

  template <class... Arguments>
  int status(const char* name, Arguments... arguments) const {
    void* const symbol = dlsym(library_, name);
    if (symbol == nullptr) throw Error{Code::driver, "libcuda.so.1 has no ", name};
    return reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...);
  }

  template <class... Arguments>
  void check(const char* name, Arguments... arguments) const {
    if (const int error = status(name, arguments...)) throw Error{Code::driver, name, " failed with error ", error};
  }

  /// Leaves no context current, so that the driver has to bring its own.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    check("cuCtxPushCurrent_v2", context_);
    const int error = status(name, arguments...);
    void* popped = nullptr;
    check("cuCtxPopCurrent_v2", &popped);
    if (error != 0) throw Error{Code::driver, name, " failed with error ", error};
  }

  void* library_ = dlopen("libcuda.so.1", RTLD_NOW);
  void* context_ = nullptr;
  bool may_exhaust_;
  std::atomic<bool> stalled_ = false;
};

}  // namespace

std::unique_ptr<Rig> cuda_rig(bool may_exhaust) { return std::make_unique<CudaRig>(may_exhaust); }

}  // namespace pagewell::conformance
