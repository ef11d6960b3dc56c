#include "gate/contexts.h"

#include <map>

#include "gate/allocations.h"
#include "gate/captures.h"
#include "gate/hooks.h"
#include "gate/kernels.h"
#include "gate/room.h"
#include "gate/streams.h"
#include "gate/usage.h"

namespace pagewell::gate {
namespace {

struct Primaries {
  Mutex mutex;
  std::map<int, CUcontext> of_devices PAGEWELL_GUARDED_BY(mutex);
};

std::atomic<int> own_contexts{0};

bool is_active(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return PAGEWELL_DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active) == CUDA_SUCCESS && active != 0;
}

/// A context takes its streams, memory and kernels with it, and no call names them.
void forget_context(CUcontext context) {
  forget_streams(context);
  forget_captures(context);
  forget_usage(context);
  forget_kernels();
  auto& primaries = the<Primaries>();
  const MutexLock lock{primaries.mutex};
  std::erase_if(primaries.of_devices, [&](const auto& entry) { return entry.second == context; });
}

}  // namespace

CUcontext primary_context(int device) {
  auto& primaries = the<Primaries>();
  const MutexLock lock{primaries.mutex};
  if (const auto known = primaries.of_devices.find(device); known != primaries.of_devices.end()) return known->second;
  // Retaining is the only way to learn the handle, and it would create a context that is not active.
  CUcontext context = nullptr;
  if (!is_active(device) || PAGEWELL_DRIVER(cuDevicePrimaryCtxRetain, &context, device) != CUDA_SUCCESS) return nullptr;
  PAGEWELL_DRIVER(cuDevicePrimaryCtxRelease, device);
  return primaries.of_devices[device] = context;
}

std::optional<Context> current_context() {
  Context context;
  if (PAGEWELL_DRIVER(cuCtxGetCurrent, &context.handle) != CUDA_SUCCESS || context.handle == nullptr) return {};
  if (PAGEWELL_DRIVER(cuCtxGetDevice, &context.device) != CUDA_SUCCESS) return {};
  context.primary = context.handle == primary_context(context.device);
  return context;
}

std::optional<Context> describe(CUcontext context) {
  const InContext entered{context};
  const std::optional<Context> found = current_context();
  return found && found->handle == context ? found : std::nullopt;
}

bool has_own_contexts() { return own_contexts > 0; }

CUresult create_context(Call call, CUdevice device) {
  const CUresult result = with_room(call, device);
  if (result == CUDA_SUCCESS) ++own_contexts;
  return result;
}

CUresult on_CtxDestroy(Call call, CUcontext context) {
  const CUresult result = call();
  if (result != CUDA_SUCCESS) return result;
  forget_context(context);
  --own_contexts;
  return result;
}

/// An open heap has a reference of its own, so this never takes the context from under it.
CUresult on_DevicePrimaryCtxRelease(Call call, CUdevice device) {
  CUcontext context = primary_context(device);
  const CUresult result = call();
  if (context != nullptr && !is_active(device)) forget_context(context);
  return result;
}

CUresult on_DevicePrimaryCtxReset(Call call, CUdevice device) {
  if (CUcontext context = primary_context(device)) {
    forget_captures(context);
    stop_serving(device);
    forget_context(context);
  }
  return call();
}

}  // namespace pagewell::gate
