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

/// One warp's way through a step's work. Each takes the next item that is left, so that all finish together.
class Items {
 public:
  Items(const Call& call, Offset count) : drawn_{&control_in(call.window).drawn}, count_{count}, at_{grid_warp()} {}

  [[nodiscard]] bool more() const { return at_ < count_; }
  [[nodiscard]] Offset at() const { return at_; }
  void next() {
    // There is one draw for each item, so the last one leaves the counter at zero.
    at_ = count_ <= grid_warps() ? count_ : grid_warps() + draw(*drawn_, static_cast<unsigned>(count_));
  }

 private:
  unsigned* drawn_;
  Offset count_;
  Offset at_;
};

}  // namespace pagewell::ep
