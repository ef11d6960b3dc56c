// Which device a call is for. The heap lives in each device's primary context.
#pragma once

#include <optional>

#include "gate/next.h"

namespace pagewell::gate {

struct Context {
  CUcontext handle = nullptr;
  int device = 0;
  bool primary = false;
};

/// Empty if this thread has none.
std::optional<Context> current_context();
std::optional<Context> describe(CUcontext context);
/// Null unless it is active.
CUcontext primary_context(int device);

/// Makes a context current for as long as it lives.
class InContext {
 public:
  explicit InContext(CUcontext context) : pushed_{PAGEWELL_DRIVER(cuCtxPushCurrent, context) == CUDA_SUCCESS} {}
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    CUcontext popped = nullptr;
    if (pushed_) PAGEWELL_DRIVER(cuCtxPopCurrent, &popped);
  }

 private:
  bool pushed_;
};

/// `Gate` describes it.
bool has_own_contexts();

}  // namespace pagewell::gate
