// The steps of dispatch and combine. For NVRTC this is the whole program, with the macros of `program_for` defined.
#pragma once

#include "ep/steps/closing.h"
#include "ep/steps/quantise.h"

#define PAGEWELL_EP_STEPS(STEP) \
  STEP(quantise)                \
  STEP(admit)                   \
  STEP(count)                   \
  STEP(signal)                  \
  STEP(wait)                    \
  STEP(conclude)                \
  STEP(plan)                    \
  STEP(send)                    \
  STEP(receive)                 \
  STEP(push)                    \
  STEP(reduce)                  \
  STEP(total)

#ifdef __CUDACC_RTC__
#define PAGEWELL_KERNEL(step) PAGEWELL_KERNEL_OF(step, Call)
PAGEWELL_EP_STEPS(PAGEWELL_KERNEL)
#endif
