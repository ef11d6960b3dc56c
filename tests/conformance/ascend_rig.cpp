#include <vector>

#include "driver/drivers.h"
#include "vendor_rig.h"

namespace pagewell::conformance {
namespace {

constexpr int host_to_device = 1;
constexpr int device_to_host = 2;
constexpr int global_capture = 0;  // ACL_MODEL_RI_CAPTURE_MODE_GLOBAL, the strictest.

void* load_acl() {
  void* const library = dlopen("libacl_rt.so", RTLD_NOW);
  return library != nullptr ? library : dlopen("libascendcl.so", RTLD_NOW);
}

class AscendRig final : public VendorRig {
 public:
  explicit AscendRig(bool may_exhaust) : VendorRig{load_acl(), may_exhaust} {
    status("aclInit", nullptr);  // It refuses a second time.
    if (status("aclrtSetDevice", 0) != 0) throw Error{Code::unavailable, "there is no Ascend device"};
  }

  ~AscendRig() override {
    resume();  // A failed check may have left work stalled.
    attempt([&] { check("aclrtSynchronizeDevice"); });
  }

  std::unique_ptr<Driver> open_driver() override { return open_ascend_driver(0); }

  void fill(Range range, std::uint8_t value) override {
    const std::vector<std::uint8_t> bytes(raw(range.size), value);
    check("aclrtMemcpy", raw(range.start), bytes.size(), bytes.data(), bytes.size(), host_to_device);
  }

  bool holds(Range range, std::uint8_t value) override {
    std::vector<std::uint8_t> bytes(raw(range.size));
    check("aclrtMemcpy", bytes.data(), bytes.size(), raw(range.start), bytes.size(), device_to_host);
    return bytes == std::vector<std::uint8_t>(bytes.size(), value);
  }

  Stream create_stream() override {
    Stream stream{};
    check("aclrtCreateStream", &stream);
    return stream;
  }

  void destroy_stream(Stream stream) override { check("aclrtDestroyStream", stream); }
  void stall(Stream stream) override { check("aclrtLaunchHostFunc", stream, &wait_for_resume, begin_stall()); }
  void begin_capture(Stream stream) override { check("aclmdlRICaptureBegin", stream, global_capture); }

  void end_capture(Stream stream) override {
    void* graph = nullptr;
    check("aclmdlRICaptureEnd", stream, &graph);
    check("aclmdlRIDestroy", graph);
  }
};

}  // namespace

std::unique_ptr<Rig> ascend_rig(bool may_exhaust) { return std::make_unique<AscendRig>(may_exhaust); }

}  // namespace pagewell::conformance
