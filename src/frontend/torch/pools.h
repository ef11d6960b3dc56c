// Private pools as CUDA graphs, graph trees and MemPool use them. The heap keeps all their state.
#pragma once

#include <unordered_set>

#include "frontend/torch/blocks.h"
#include "frontend/torch/pool_source.h"

namespace pagewell::pytorch::pools {

inline void begin_route(Gpu& gpu, PoolId pool, std::function<bool(cudaStream_t)> filter) {
  Heap& heap = gpu.heap();
  const c10::cuda::CUDAGuard guard{gpu.index};  // The default stream's handle means that of the current device.
  const StreamRef current = current_stream(gpu.index);
  // A graph opens its route just before the capture starts, with a filter that passes only capturing streams. The
  // other callers (`use_mem_pool`, warm-up runs) pass this thread or this stream from the start.
  const bool captures = !filter(to_cuda(current.handle)) || is_capturing(current.handle);
  gpu.routes.begin(heap, {.pool = pool,
                          .filter = [filter = std::move(filter)](Stream stream) { return filter(to_cuda(stream)); },
                          .captures = captures,
                          .origin = current});
  // Servers export a graph's activations through legacy IPC for their own all-reduce, which fails on mapped pages
  // unless the gate answers it. Plain memory is quicker to share, but can neither move nor spill.
  if (captures && heap.driver().watch() == nullptr) heap.prefer_plain_memory(pool);
}

/// With a `source`, a new pool takes its segments from that allocator in place of the heap's pages.
inline void acquire(Gpu& gpu, PoolId pool, std::shared_ptr<native::CUDAAllocator> source) {
  gpu.heap().acquire_pool(pool, source != nullptr ? std::make_shared<AllocatorSource>(std::move(source)) : nullptr);
}

inline bool holds_exactly(Gpu& gpu, PoolId pool, const std::unordered_set<void*>& expected) {
  const std::vector<Block> blocks = gpu.heap().pool_blocks(pool);
  return blocks.size() == expected.size() &&
         std::ranges::all_of(blocks, [&](const Block& block) { return expected.contains(to_pointer(block.address)); });
}

/// The blocks that a pool had at one moment, to which graph trees later return it.
struct Checkpoint final : native::AllocatorState {
  Checkpoint(Gpu& gpu, PoolId id) : pool{id}, blocks{gpu.heap().pool_blocks(id)} {}

  PoolId pool;
  std::vector<Block> blocks;
};

inline native::CheckpointDelta restore(Gpu& gpu, const native::AllocatorState* state) {
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(state);
  TORCH_CHECK(checkpoint != nullptr, "This checkpoint was not taken from pagewell's allocator.");
  const ContextScope context{native::RecordContext::STATE};
  native::CheckpointDelta delta;
  for (const Address freed : gpu.heap().restore_pool(checkpoint->pool, checkpoint->blocks)) {
    delta.ptrs_freed.push_back(to_pointer(freed));
  }
  for (const Block& block : checkpoint->blocks) {
    delta.dataptrs_allocd.push_back(Blocks::owning(to_pointer(block.address), gpu));
  }
  return delta;
}

}  // namespace pagewell::pytorch::pools
