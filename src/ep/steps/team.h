// The threads that run a step, and how they reach memory. On the GPU they are a grid of blocks of warps. On the CPU
// one thread is all of those, so the same loops cover everything.
#pragma once

#include "ep/steps/layout.h"
#include "ep/steps/tables.h"

namespace pagewell::ep {

inline constexpr int block_threads = 1024;  // The most.

/// What one thread moves at once.
template <int words>
struct Unit {
  unsigned word[words];
};

}  // namespace pagewell::ep

#ifdef __CUDACC_RTC__
#include "ep/steps/team_cuda.h"
#else
#include "ep/steps/team_host.h"
#endif

namespace pagewell::ep {

inline int warp_thread() { return block_thread() % warp_size; }
inline int block_warp() { return block_thread() / warp_size; }
inline Offset grid_thread() { return Offset{grid_block()} * block_size() + block_thread(); }
inline Offset grid_size() { return Offset{grid_blocks()} * block_size(); }
inline Offset grid_warp() { return grid_thread() / warp_size; }
inline Offset grid_warps() { return grid_size() / warp_size; }

}  // namespace pagewell::ep
