#include "contexts.h"

#include <array>
#include <cstdlib>

#include "call.h"
#include "devices.h"
#include "usage.h"

namespace cuda_double {
namespace {

std::array<CUctx_st, device_count> primary_contexts{{{.device = 0, .active = false}, {.device = 1, .active = false}}};
void (*before_shutdown)() = nullptr;

// Not a vector, which would be destroyed before the main thread's exit handlers run.
thread_local std::array<CUcontext, 16> context_stack{};
thread_local std::size_t stack_depth = 0;

CUcontext top_context() { return stack_depth == 0 ? nullptr : context_stack.at(stack_depth - 1); }

void push_context(CUcontext context) {
  require(context == primary_contexts.data() || context == &primary_contexts[1], CUDA_ERROR_INVALID_CONTEXT);
  context_stack.at(stack_depth++) = context;
}

/// The first context brings an exit handler, after which no thread can use the driver.
void shut_down_at_exit() {
  static const int refused = std::atexit([] {
    if (before_shutdown != nullptr) before_shutdown();
    shut_down();
  });
  require(refused == 0, CUDA_ERROR_OUT_OF_MEMORY);
}

}  // namespace

CUcontext current_context() {
  require(top_context() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  return top_context();
}

}  // namespace cuda_double

using namespace cuda_double;

void double_before_shutdown(void (*handler)()) { before_shutdown = handler; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call([&] {
    require_device(device);
    require(device == 0 || !has_fault("full"), CUDA_ERROR_OUT_OF_MEMORY);
    if (!primary_contexts.at(device).active) charge(device, context_bytes());
    shut_down_at_exit();
    *context = &primary_contexts.at(device);
    (*context)->active = true;
  });
}

/// The double counts no references, so the context stays.
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call([&] {
    require_device(device);
    require(primary_contexts.at(device).active, CUDA_ERROR_INVALID_CONTEXT);
  });
}

/// What the context held is not freed.
CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return call([&] {
    require_device(device);
    primary_contexts.at(device).active = false;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call([&] {
    require_device(device);
    *flags = 0;
    *active = primary_contexts.at(device).active ? 1 : 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call([&] { *context = top_context(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call([&] { *device = current_context()->device; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return call([&] {
    if (stack_depth != 0) --stack_depth;
    if (context != nullptr) push_context(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call([&] { push_context(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return call([&] {
    forbid_unless(stack_depth != 0, "a context was popped that was never pushed");
    if (context != nullptr) *context = top_context();
    --stack_depth;
  });
}
