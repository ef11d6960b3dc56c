#include <vector>

#include "driver/drivers.h"
#include "vendor_rig.h"

namespace pagewell::conformance {
namespace {

constexpr unsigned non_blocking_stream = 1;  // CU_STREAM_NON_BLOCKING
constexpr int global_capture = 0;            // CU_STREAM_CAPTURE_MODE_GLOBAL, the strictest.

class CudaRig final : public VendorRig {
 public:
  explicit CudaRig(bool may_exhaust) : VendorRig{dlopen("libcuda.so.1", RTLD_NOW), may_exhaust} {
    int device = 0;
    if (status("cuInit", 0U) != 0 || status("cuDeviceGet", &device, 0) != 0) {
      throw Error{Code::unavailable, "there is no CUDA device"};
    }
    check("cuDevicePrimaryCtxRetain", &context_, device);
  }

  ~CudaRig() override {
    resume();  // A failed check may have left work stalled.
    attempt([&] { call("cuCtxSynchronize"); });
  }

  std::unique_ptr<Driver> open_driver() override { return open_cuda_driver(0); }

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

  void stall(Stream stream) override { call("cuLaunchHostFunc", stream, &wait_for_resume, begin_stall()); }

  void begin_capture(Stream stream) override { call("cuStreamBeginCapture_v2", stream, global_capture); }

  void end_capture(Stream stream) override {
    void* graph = nullptr;
    call("cuStreamEndCapture", stream, &graph);
    call("cuGraphDestroy", graph);
  }

 private:
  /// Leaves no context current, so that the driver has to bring its own.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    check("cuCtxPushCurrent_v2", context_);
    const int error = status(name, arguments...);
    void* popped = nullptr;
    check("cuCtxPopCurrent_v2", &popped);
    if (error != 0) throw Error{Code::driver, name, " failed with error ", error};
  }

  void* context_ = nullptr;
};

}  // namespace

std::unique_ptr<Rig> cuda_rig(bool may_exhaust) { return std::make_unique<CudaRig>(may_exhaust); }

}  // namespace pagewell::conformance
