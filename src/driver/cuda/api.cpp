#include "driver/cuda/api.h"

#include <dlfcn.h>

#include "base/error.h"
#include "driver/vendor_lifetime.h"

#define PAGEWELL_QUOTE(name) #name

namespace pagewell::cuda {
namespace {

constinit VendorLifetime lifetime;
std::atomic<const gate::Gate*> found_gate{nullptr};
std::atomic<std::uint64_t> forks_at_load{0};

struct Retired {
  CUcontext context;
  const Retired* earlier;
};
std::atomic<const Retired*> retired{nullptr};

/// One of another release still forwards every call, so the heap can do without it.
const gate::Gate* find_gate(void* library) {
  const auto table = reinterpret_cast<const gate::Gate* (*)()>(dlsym(library, gate::gate_symbol));
  return table != nullptr && table()->version == gate::interface_version && table()->connect() ? table() : nullptr;
}

Error describe(const Api& calls, CUresult result, Code code, const char* action) {
  const char* name = "an unknown error";
  const char* meaning = "";
  if (calls.cuGetErrorName(result, &name) != CUDA_SUCCESS || calls.cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return Error{code, "CUDA could not ", action, " (error ", static_cast<int>(result), ")"};
  }
  return Error{code, "CUDA could not ", action, " (", name, ": ", meaning, ")"};
}

Api load() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error{Code::unavailable, "cannot load the NVIDIA driver (", dlerror(), "). Install it, or use the CPU."};
  }
  Api calls;
  calls.gate = find_gate(library);
  const auto require = [&](const char* name) {
    void* const symbol = calls.gate != nullptr ? calls.gate->driver_symbol(name) : dlsym(library, name);
    if (symbol == nullptr) throw Error{Code::unavailable, "the NVIDIA driver lacks ", name, ". Update it."};
    return symbol;
  };
#define PAGEWELL_LOAD(name) calls.name = reinterpret_cast<decltype(calls.name)>(require(PAGEWELL_QUOTE(name)));
  PAGEWELL_CUDA_CALLS(PAGEWELL_LOAD)
#undef PAGEWELL_LOAD
  calls.cuCtxRecordEvent = reinterpret_cast<decltype(calls.cuCtxRecordEvent)>(dlsym(library, "cuCtxRecordEvent"));
  calls.launch_for_program = reinterpret_cast<decltype(&::cuLaunchKernel)>(dlsym(library, "cuLaunchKernel"));
  // Through the gate, which may wait for room for the context.
  calls.cuDevicePrimaryCtxRetain =
      reinterpret_cast<decltype(calls.cuDevicePrimaryCtxRetain)>(dlsym(library, "cuDevicePrimaryCtxRetain"));
  calls.library = library;

  if (const CUresult result = calls.cuInit(0); result != CUDA_SUCCESS) {
    throw describe(calls, result, Code::unavailable, "start");
  }
  lifetime.begin();
  forks_at_load = fork_count();
  found_gate = calls.gate;
  return calls;
}

}  // namespace

const Api& api() {
  if (const char* const reason = lifetime.why_over()) throw Error{Code::wrong_state, "cannot use CUDA: ", reason};
  static const Api calls = load();
  return calls;
}

const gate::Gate* gate_in_use() noexcept { return forks_at_load == fork_count() ? found_gate.load() : nullptr; }

void retire(CUcontext context) {
  auto* const entry = new Retired{.context = context, .earlier = retired};
  while (!retired.compare_exchange_weak(entry->earlier, entry)) {
  }
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  throw describe(api(), result, result == CUDA_ERROR_OUT_OF_MEMORY ? Code::out_of_memory : Code::driver, action);
}

Scope::Scope(CUcontext context) : api_{&api()} {
  for (const Retired* one = retired; one != nullptr; one = one->earlier) {
    if (one->context == context) throw Error{Code::wrong_state, "cannot use CUDA: the program has reset the device"};
  }
  CUcontext current = nullptr;
  check(api_->cuCtxGetCurrent(&current), "read the thread's context");
  if (current != context) {
    check(api_->cuCtxPushCurrent(context), "enter the device's context");
    pushed_ = true;
  }
  api_->cuThreadExchangeStreamCaptureMode(&mode_);
}

Scope::~Scope() {
  api_->cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) api_->cuCtxPopCurrent(&popped);
}

}  // namespace pagewell::cuda
