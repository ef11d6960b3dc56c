// Frees among so many blocks that they wait. Nothing but the choice of addresses may show it.
#include "heap/backlog.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <random>
#include <vector>

#include "driver/drivers.h"
#include "support/testbed.h"

namespace pagewell::testing {
namespace {

void crowd(Heap& heap) {
  for (std::size_t count = 0; count < Backlog::least_blocks; ++count) heap.allocate({.size = 1_B});
}

/// Log-uniform, about.
Bytes any_size(std::mt19937& random, Bytes largest) { return Bytes{8 + ((random() % raw(largest)) >> random() % 14)}; }

TEST(Backlog, OnlyACrowdedHeapKeepsADroppedAddressBack) {
  Testbed bed{cuda_capabilities, 1_GiB};
  const auto comes_back = [&] {
    const Address address = bed.heap->allocate({.size = 4_KiB});
    bed.heap->allocate({.size = 4_KiB});
    EXPECT_TRUE(bed.heap->drop(address));
    return bed.heap->allocate({.size = 4_KiB}) == address;
  };
  EXPECT_TRUE(comes_back());
  bed.heap->allocate({.size = 1_B});
  crowd(*bed.heap);
  EXPECT_FALSE(comes_back());
}

TEST(Backlog, AnotherHeapsBlockIsRefusedAndASecondFreeIsSeen) {
  Heap heap{open_host_driver()};
  Heap other{open_host_driver()};
  crowd(heap);
  const Address own = heap.allocate({.size = 4_KiB});
  EXPECT_FALSE(heap.drop(other.allocate({.size = 4_KiB})));
  EXPECT_TRUE(heap.drop(own));
  EXPECT_EQ(heap.free(own), 0_B);
}

TEST(Backlog, AWaitingFreeCostsNoPageAndNoRefusal) {
  Testbed bed{cuda_capabilities, 1_GiB};
  crowd(*bed.heap);
  Address block = bed.written(640_MiB).start;
  const Bytes held = bed.held();
  for (int turn = 0; turn < 8; ++turn) {
    bed.heap->drop(block);
    block = bed.written(640_MiB).start;
  }
  bed.heap->drop(block);
  EXPECT_EQ(bed.heap->stats().highest_held_bytes, held);
  EXPECT_EQ(bed.heap->stats().retries, 0U);
  bed.heap->drop(bed.written(1_KiB).start);  // The heap ends with this one waiting.
}

TEST(Backlog, ABlockOnAnotherStreamWaitsOnlyForTheWorkBeforeItsFree) {
  Heap heap{open_simulated_driver(cuda_capabilities, 80_GiB)};
  crowd(heap);
  const Address block = heap.allocate({.size = 256_MiB});
  heap.record_stream(block, {stream_b}, heap.driver());
  const Bytes peak = heap.stats().highest_live_bytes;
  heap.drop(block);
  heap.allocate({.size = 256_MiB});
  EXPECT_EQ(heap.stats().highest_live_bytes, peak);
}

TEST(Backlog, AWaitingFreeDoesNotChangeTheChoiceOfArena) {
  const auto held_after = [](auto release, Bytes lasting, Bytes temporary) {
    Heap heap{open_simulated_driver(cuda_capabilities, 80_GiB)};
    crowd(heap);
    for (int layer = 0; layer < 40; ++layer) {
      const Address block = heap.allocate({.size = temporary});
      heap.allocate({.size = lasting});
      (heap.*release)(block);
    }
    return heap.stats().highest_held_bytes;
  };
  EXPECT_EQ(held_after(&Heap::drop, 0_B, 40_MiB), held_after(&Heap::free, 0_B, 40_MiB));
  EXPECT_EQ(held_after(&Heap::drop, 50_MiB, 70_MiB), held_after(&Heap::free, 50_MiB, 70_MiB));
}

TEST(Backlog, EveryCountAndPeakIsThatOfPromptFrees) {
  std::mt19937 random{1};
  Heap late{open_simulated_driver(cuda_capabilities, 80_GiB)};
  Heap prompt{open_simulated_driver(cuda_capabilities, 80_GiB)};
  crowd(late);
  crowd(prompt);
  std::vector<std::pair<Address, Address>> blocks(64);
  for (int step = 0; step < 50'000; ++step) {
    auto& [ours, theirs] = blocks[random() % blocks.size()];
    const bool was_live = ours != Address{};
    if (was_live) {
      ASSERT_TRUE(late.drop(std::exchange(ours, {})));
      prompt.free(theirs);
    }
    if (!was_live || random() % 4 != 0) {
      const Request request{.size = any_size(random, 16_MiB)};
      ours = late.allocate(request);
      theirs = prompt.allocate(request);
    }
    if (random() % 50 != 0) continue;
    const Stats found = late.stats();
    const Stats wanted = prompt.stats();
    for (const auto gauge : {&Stats::owned_blocks, &Stats::owned_bytes, &Stats::live_blocks, &Stats::live_rounded_bytes,
                             &Stats::live_bytes}) {
      ASSERT_TRUE(found.*gauge == wanted.*gauge) << "at step " << step;
    }
    ASSERT_EQ(found.highest_live_bytes, wanted.highest_live_bytes);
    late.reset_peaks();
    prompt.reset_peaks();
  }
  late.check();
}

TEST(Backlog, KeepsStreamOrder) {
  struct Written {
    Range range;
    Stream stream{};
    Tag tag{};
  };
  for (const Capabilities capabilities : {cuda_capabilities, without_aliasing(cuda_capabilities)}) {
    Testbed bed{capabilities, 512_MiB};
    crowd(*bed.heap);
    std::mt19937 random{2};
    std::vector<Written> blocks(32);
    for (std::uint64_t step = 1; step < 3000; ++step) {
      Written& block = blocks[random() % blocks.size()];
      if (block.range.size != 0_B) {
        const Stream reader = step > 2000 && random() % 16 == 0 ? stream_b : block.stream;
        if (reader != block.stream) bed.heap->record_stream(block.range.start, {reader}, bed.heap->driver());
        bed.machine.order({0, reader}, bed.machine.queued({0, block.stream}));
        bed.device.read({0, reader}, block.range, block.tag);
        ASSERT_TRUE(bed.heap->drop(block.range.start));
      }
      const Stream stream = step / 100 % 2 == 0 ? Stream{} : stream_a;
      block = {bed.written(any_size(random, 16_MiB), stream, Tag{step}), stream, Tag{step}};
      if (random() % 64 == 0) bed.heap->trim();
    }
  }
}

TEST(Backlog, ServesManyThreads) {
  Heap heap{open_host_driver()};
  crowd(heap);
  const auto work = [&](std::uint32_t worker) {
    std::mt19937 random{worker};
    std::vector<std::pair<Address, std::uint64_t>> blocks(16);
    for (std::uint64_t step = 0; step < 4000; ++step) {
      auto& [address, tag] = blocks[random() % blocks.size()];
      if (address != Address{}) {
        EXPECT_EQ(std::memcmp(to_pointer(address), &tag, sizeof tag), 0);
        EXPECT_TRUE(heap.drop(address));
      }
      address = heap.allocate({.size = any_size(random, 256_KiB)});
      tag = step << 8U | worker;
      std::memcpy(to_pointer(address), &tag, sizeof tag);
      if (step % 512 == 0) heap.trim();
    }
    for (const auto& [address, tag] : blocks) heap.drop(address);
  };
  std::vector<std::future<void>> threads(4);
  std::ranges::generate(threads, [&, worker = 0U]() mutable { return std::async(std::launch::async, work, worker++); });
  for (auto& thread : threads) thread.get();
  EXPECT_EQ(heap.stats().owned_blocks.all.current, Backlog::least_blocks);
  heap.check();
}

}  // namespace
}  // namespace pagewell::testing
