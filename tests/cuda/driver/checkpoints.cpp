// Only the states of NVIDIA's suspension, kept in a file beside DOUBLE_MACHINE. No memory moves.
#include <cuda.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include "call.h"

using namespace cuda_double;

namespace {

std::string file_of(int pid) {
  const char* const machine = std::getenv("DOUBLE_MACHINE");
  require(machine != nullptr, CUDA_ERROR_NOT_SUPPORTED);
  return machine + ("." + std::to_string(pid));
}

CUprocessState state_of(int pid) {
  int state = CU_PROCESS_STATE_RUNNING;
  std::ifstream{file_of(pid)} >> state;
  return static_cast<CUprocessState>(state);
}

CUresult change(int pid, CUprocessState from, CUprocessState to) {
  return call([&] {
    require(state_of(pid) == from, CUDA_ERROR_ILLEGAL_STATE);
    require(to != CU_PROCESS_STATE_CHECKPOINTED || !has_fault("checkpoint"), CUDA_ERROR_NOT_SUPPORTED);
    std::ofstream{file_of(pid)} << to;
  });
}

}  // namespace

CUresult cuCheckpointProcessGetState(int pid, CUprocessState* state) {
  return call([&] { *state = state_of(pid); });
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs* /*options*/) {
  return change(pid, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs* /*options*/) {
  return change(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED);
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs* /*options*/) {
  return change(pid, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs* /*options*/) {
  return change(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING);
}
