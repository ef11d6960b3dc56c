// Many threads on one heap, for ThreadSanitizer above all.
#include <array>
#include <atomic>
#include <cstring>
#include <future>
#include <random>
#include <vector>

#include "driver/drivers.h"
#include "support/testbed.h"

namespace pagewell::testing {
namespace {

constexpr std::uint32_t workers = 8;

/// Each worker has a stream and a pool, and leaves its blocks in shared slots for whichever comes next to free.
template <class Fill, class Verify>
void hammer(Heap& heap, Bytes largest, const Fill& fill, const Verify& verify) {
  std::array<std::atomic<Address>, 32> slots{};
  const auto work = [&](std::uint32_t worker) {
    std::mt19937 random{worker};
    const StreamRef stream{Stream{worker}};
    const PoolId pool{1, worker};
    heap.acquire_pool(pool);
    for (int step = 0; step < 1000; ++step) {
      const Bytes size{8 + ((random() % raw(largest)) >> (random() % 8))};
      const Address address = heap.allocate({.size = size, .stream = stream, .pool = step % 8 == 0 ? pool : PoolId{}});
      fill(*heap.find(address));
      if (const auto taken = heap.find(slots.at(random() % slots.size()).exchange(address))) {
        heap.record_stream(taken->address, stream, heap.driver());
        verify(*taken, stream.handle);
        EXPECT_EQ(heap.free(taken->address), taken->size);
      }
      if (step % 128 != 0) continue;
      heap.trim();
      heap.check();
      heap.reset_peaks();
      heap.inspect([](const std::vector<Segment>& segments) { EXPECT_FALSE(segments.empty()); });
      EXPECT_LE(heap.stats().owned_blocks.all.current, slots.size() + workers);
    }
    heap.release_pool(pool);
  };
  std::vector<std::future<void>> threads;
  threads.reserve(workers);
  for (std::uint32_t worker = 0; worker < workers; ++worker) {
    threads.push_back(std::async(std::launch::async, work, worker));
  }
  for (auto& thread : threads) thread.get();

  for (const auto& slot : slots) heap.free(slot);
  heap.trim();
  EXPECT_EQ(heap.stats().owned_blocks.all.removed, workers * 1000);
  EXPECT_EQ(heap.stats().held_bytes.all.current, 0U);
}

TEST(Threads, KeepStreamOrder) {
  for (const Capabilities capabilities : {tiny_capabilities, without_aliasing(tiny_capabilities)}) {
    Testbed bed{capabilities, 64_MiB};
    const auto tag = [](const Block& block) { return Tag{raw(block.address) + raw(block.requested)}; };
    hammer(
        *bed.heap, 16_KiB,
        [&](const Block& block) { bed.device.write({0, block.stream}, {block.address, block.size}, tag(block)); },
        [&](const Block& block, Stream stream) {
          bed.machine.order({0, stream}, bed.machine.queued({0, block.stream}));
          bed.device.read({0, stream}, {block.address, block.size}, tag(block));
        });
  }
}

// The fake's own lock orders the threads, which can hide a race. The host driver has none.
TEST(Threads, ShareRealMemory) {
  Heap heap{open_host_driver()};
  const auto ends = [](const Block& block) {
    return std::array{to_pointer(block.address), to_pointer(block.address + (block.size - 8_B))};
  };
  hammer(
      heap, 1_MiB,
      [&](const Block& block) {
        for (void* const end : ends(block)) std::memcpy(end, &block.address, 8);
      },
      [&](const Block& block, Stream /*stream*/) {
        for (void* const end : ends(block)) EXPECT_EQ(std::memcmp(end, &block.address, 8), 0);
      });
}

}  // namespace
}  // namespace pagewell::testing
