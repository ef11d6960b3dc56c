// NVIDIA's suspension of a process from outside, which needs a driver for CUDA 12.8 or later.
#include <dlfcn.h>

#include "driver/cuda/api.h"
#include "driver/drivers.h"

#define PAGEWELL_OPTIONAL_CALL(name) find_call<decltype(&::name)>(#name)

namespace pagewell {
namespace {

template <class Function>
Function find_call(const char* name) {
  void* const found = dlsym(cuda::api().library, name);
  if (found == nullptr)
    throw Error{Code::unavailable, "the NVIDIA driver lacks ", name, ", which came with release 570"};
  return reinterpret_cast<Function>(found);
}

CUprocessState state_of(int pid) {
  CUprocessState state{};
  cuda::check(PAGEWELL_OPTIONAL_CALL(cuCheckpointProcessGetState)(pid, &state), "inspect the process");
  return state;
}

void unlock(int pid) {
  CUcheckpointUnlockArgs none{};
  cuda::check(PAGEWELL_OPTIONAL_CALL(cuCheckpointProcessUnlock)(pid, &none), "unlock the process");
}

}  // namespace

void release_cuda_contexts(int pid) {
  if (state_of(pid) == CU_PROCESS_STATE_RUNNING) {
    CUcheckpointLockArgs patience{};
    patience.timeoutMs = 10'000;
    cuda::check(PAGEWELL_OPTIONAL_CALL(cuCheckpointProcessLock)(pid, &patience), "lock the process");
  }
  if (state_of(pid) != CU_PROCESS_STATE_LOCKED) return;
  CUcheckpointCheckpointArgs none{};
  const CUresult result = PAGEWELL_OPTIONAL_CALL(cuCheckpointProcessCheckpoint)(pid, &none);
  if (result != CUDA_SUCCESS) attempt([pid] { unlock(pid); });
  cuda::check(result, "checkpoint the process");
}

bool lacks_cuda_contexts(int pid) { return state_of(pid) != CU_PROCESS_STATE_RUNNING; }

void restore_cuda_contexts(int pid) {
  if (state_of(pid) == CU_PROCESS_STATE_CHECKPOINTED) {
    CUcheckpointRestoreArgs none{};
    cuda::check(PAGEWELL_OPTIONAL_CALL(cuCheckpointProcessRestore)(pid, &none), "restore the process");
  }
  if (state_of(pid) != CU_PROCESS_STATE_RUNNING) unlock(pid);
}

}  // namespace pagewell
