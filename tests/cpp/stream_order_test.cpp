// Memory under unfinished work, and under graphs. The testbed fails a test in which the heap breaks the order.
#include <future>
#include <random>

#include "driver/drivers.h"
#include "support/testbed.h"

namespace pagewell::testing {
namespace {

constexpr PoolId pool{0, 1};

/// A block as the C API makes it, with unfinished work on the external stream of that number.
Address written_externally(Testbed& bed, Bytes size, std::uintptr_t number) {
  const Address start = bed.heap->allocate({.size = size, .stream = {Stream{number}, true}, .outside_captures = true});
  bed.device.write({0, Stream{number}}, {start, size}, Tag{number});
  return start;
}

class StreamOrder : public ::testing::TestWithParam<bool> {
 protected:
  /// A block that only a graph has used.
  Range captured(Bytes size) {
    Range block{{}, size};
    heap.acquire_pool(pool);
    bed.capture(stream_a, [&] {
      block.start = heap.allocate({.size = size, .stream = {stream_a}, .pool = pool});
      heap.free(block.start);
    });
    return block;
  }

  Testbed bed{GetParam() ? cuda_capabilities : without_aliasing(cuda_capabilities), 1_GiB};
  Heap& heap = *bed.heap;
};

TEST_P(StreamOrder, TrimWaitsBeforeItUnmaps) {
  const Range kept = bed.written(64_MiB, stream_a, Tag{1});
  heap.free(bed.written(256_MiB, stream_a).start);
  heap.free(bed.written(256_MiB, stream_b).start);
  heap.trim();
  EXPECT_EQ(bed.held(), kept.size);
  EXPECT_TRUE(bed.device.holds(kept, Tag{1}));
}

TEST_P(StreamOrder, AStreamReusesItsOwnBlockWithNoCallAtAll) {
  heap.free(bed.written(100_MiB, stream_a).start);
  const std::uint64_t calls = bed.machine.calls();
  heap.free(bed.written(100_MiB, stream_a).start);
  EXPECT_EQ(bed.machine.calls(), calls);
}

TEST_P(StreamOrder, NoStreamStrandsMemory) {
  for (std::uintptr_t stream = 0; stream < 40; ++stream) {
    heap.free(bed.written(stream % 2 == 0 ? 1_GiB : 48_MiB, Stream{stream}).start);
  }
  EXPECT_EQ(heap.stats().failures, 0U);
}

TEST_P(StreamOrder, PagesLeaveAStreamThatWasDestroyedUnderItsWork) {
  const Range block{heap.allocate({.size = 1_GiB, .stream = {stream_a, true}}), 1_GiB};
  bed.device.write({0, stream_a}, block, Tag{1});
  bed.machine.destroy({0, stream_a});
  heap.free(block.start);
  EXPECT_TRUE(bed.device.holds(bed.written(1_GiB, stream_b, Tag{2}), Tag{2}));
}

TEST_P(StreamOrder, ARecordedStreamKeepsAFreedBlockLiveUntilItFinishes) {
  const Range block = bed.written(1_MiB, stream_a, Tag{1});
  bed.machine.order({0, stream_b}, bed.machine.queued({0, stream_a}));
  const Clock read = bed.device.read({0, stream_b}, block, Tag{1});
  ASSERT_TRUE(heap.record_stream(block.start, {stream_b}, heap.driver()));
  heap.free(block.start);
  EXPECT_NE(bed.written(1_MiB, stream_a).start, block.start);
  EXPECT_EQ(heap.stats().live_blocks.all.current, 2U);

  bed.machine.finish(read);
  EXPECT_EQ(bed.written(1_MiB, stream_a).start, block.start);
  EXPECT_EQ(heap.stats().host_waits, 0U);
}

TEST_P(StreamOrder, AFreedBlocksPagesWaitForAStreamThatNeverAllocates) {
  constexpr Stream reader{0x30};
  heap.add_streams(heap, [] { return std::vector{reader}; });
  bed.machine.set_room(true);
  const Range block = bed.written(256_MiB, stream_a, Tag{1});
  bed.machine.synchronize({0, stream_a});
  const Clock read = bed.device.read({0, reader}, block, Tag{1});
  heap.free(block.start);
  bed.written(256_MiB, stream_b);
  EXPECT_EQ(bed.held(), 512_MiB);

  bed.machine.finish(read);
  bed.written(256_MiB);
  EXPECT_LE(bed.held(), 512_MiB + 128_MiB);
}

TEST_P(StreamOrder, ANewStreamWithAnOldHandleDoesNotVouchForTheOldOnesWork) {
  const StreamRef external{stream_a, true};
  bed.machine.set_room(true);
  const Range block{heap.allocate({.size = 256_MiB, .stream = external}), 256_MiB};
  bed.device.write({0, stream_a}, block, Tag{1});
  heap.free(block.start);
  bed.machine.replace({0, stream_a});
  for (int round = 0; round < 3; ++round) {
    bed.written(128_MiB, stream_b);
    bed.machine.finish(bed.machine.queued({0, stream_b}));
    heap.allocate({.size = 512_B, .stream = external});
  }
  EXPECT_GT(bed.held(), 640_MiB);
}

TEST_P(StreamOrder, AnExternalStreamsPagesLeaveOnceALaterRequestHasNamedIt) {
  const StreamRef external{stream_a, true};
  bed.machine.set_room(true);
  bed.keeps_up = true;
  const Range block{heap.allocate({.size = 256_MiB, .stream = external}), 256_MiB};
  bed.device.write({0, stream_a}, block, Tag{1});
  heap.free(block.start);
  bed.written(256_MiB, stream_b);
  EXPECT_EQ(bed.held(), 512_MiB);

  heap.allocate({.size = 512_B, .stream = external});
  bed.written(256_MiB, stream_b);
  EXPECT_LE(bed.held(), 512_MiB + 128_MiB);
}

TEST_P(StreamOrder, OutsideCapturesAStreamForEachRequestStrandsNothing) {
  for (std::uintptr_t number = 1; number <= 20; ++number) {
    heap.free(written_externally(bed, 128_MiB, number));
    bed.machine.destroy({0, Stream{number}});
    bed.device.finish_all();
  }
  EXPECT_LE(bed.held(), 384_MiB);
  EXPECT_EQ(heap.stats().host_waits, 0U);
}

TEST_P(StreamOrder, AStreamForEachRequestMapsNothingAfterTheFirst) {
  std::uint64_t calls_of_the_first = 0;
  for (std::uintptr_t number = 1; number <= 20; ++number) {
    for (const Bytes size : {512_B, 128_MiB}) {
      const Address block = written_externally(bed, size, number);
      EXPECT_EQ(heap.find(block)->stream, Stream{number});
      heap.free(block);
    }
    bed.machine.destroy({0, Stream{number}});
    bed.device.finish_all();
    if (number == 1) calls_of_the_first = heap.stats().driver_calls;
  }
  EXPECT_EQ(heap.stats().driver_calls, calls_of_the_first);
}

TEST_P(StreamOrder, ANewStreamLeavesALaneThatHasABlockOrUnfinishedWork) {
  const auto written_on = [&](std::uintptr_t number) { return written_externally(bed, 512_B, number); };
  const Address kept = written_on(1);
  bed.device.finish_all();
  const Address freed = written_on(2);
  heap.free(freed);
  EXPECT_NE(written_on(3), freed);
  EXPECT_EQ(heap.find(kept)->stream, Stream{1});

  bed.device.finish_all();
  EXPECT_EQ(written_on(4), freed);
}

TEST(WithNoEventForAWholeDevice, ExternalStreamsMakeNothingWaitWhileThereIsRoom) {
  Capabilities capabilities = cuda_capabilities;
  capabilities.record_all_waits = true;
  Testbed bed{capabilities, 8_GiB};
  Heap& heap = *bed.heap;
  bed.machine.set_room(true);
  const auto written_on = [&](std::uintptr_t number) { return written_externally(bed, 256_MiB, number); };
  for (std::uintptr_t number = 1; number <= 4; ++number) heap.free(written_on(number));

  const Address shared = written_on(1);
  heap.record_stream(shared, {Stream{2}, true}, heap.driver());
  heap.free(shared);
  written_on(2);
  bed.device.finish_all();
  EXPECT_EQ(written_on(1), shared);
}

TEST_P(StreamOrder, AShortageLeavesAPeersCaptureAlone) {
  heap.add_streams(bed.second, [] { return std::vector<Stream>{}; });
  heap.free(bed.written(1_GiB, stream_a).start);
  const StreamRef origin{stream_b, true};
  bed.second.begin_capture(origin);
  bed.machine.begin_capture({1, stream_b}, Capture::announced);
  EXPECT_THAT([&] { bed.written(1_GiB); }, fails_with(Code::out_of_memory, "during a graph capture"));
  bed.machine.end_capture({1, stream_b});
  bed.second.end_capture(origin);
  bed.written(1_GiB);
}

TEST_P(StreamOrder, NoFenceMakesBlockingStreamsWaitForEachOther) {
  bed.machine.make_blocking({0, stream_a});
  heap.allocate({.size = 512_B, .stream = {stream_a, true}});
  for (const Bytes size : {64_MiB, 256_MiB, 1_MiB}) {
    heap.free(bed.written(size).start);
    heap.allocate({.size = size, .stream = {stream_a, true}});
  }
  EXPECT_THAT(bed.machine.violations(), ::testing::IsEmpty());
}

TEST_P(StreamOrder, AHostFarAheadOfAStalledStreamNeverWaitsAndKeepsToItsAddresses) {
  Testbed roomy{GetParam() ? cuda_capabilities : without_aliasing(cuda_capabilities), 80_GiB};
  std::mt19937 random{1};
  std::vector<Address> live(7);
  const auto churn = [&] {
    for (int step = 0; step < 1500; ++step) {
      Address& block = live[random() % live.size()];
      roomy.heap->free(block);
      block = roomy.written(1_MiB * (1 + (random() % 200)), stream_a).start;
    }
  };
  roomy.machine.stall({0, stream_a});
  roomy.machine.set_room(true);
  churn();
  roomy.capture(stream_b, churn);
  EXPECT_LE(roomy.device.usage().reservations, 3U * 16);
  EXPECT_LE(roomy.held(), 3_GiB);
}

TEST_P(StreamOrder, ADeadPoolsPagesStayUntilTheCacheIsEmptied) {
  heap.acquire_pool(pool);
  const Range scratch = bed.written(128_MiB, stream_a, {}, pool);
  const Range workspace = bed.written(128_MiB, stream_a, {}, pool);
  heap.free(scratch.start);
  heap.release_pool(pool);
  heap.trim();
  EXPECT_EQ(bed.held(), workspace.size);

  // Another graph goes on using the workspace after it has been freed.
  heap.free(workspace.start);
  bed.keeps_up = true;
  const Range other = bed.written(512_MiB, stream_a, Tag{1});
  bed.device.write({0, stream_a}, workspace, Tag{2});
  EXPECT_TRUE(bed.device.holds(other, Tag{1}));
  heap.trim();
  EXPECT_EQ(bed.held(), other.size);
}

TEST_P(StreamOrder, ACaptureThatFailedNeedsNoEnd) {
  const auto fail_to_capture = [&](StreamRef origin) {
    heap.begin_capture(origin);
    bed.machine.begin_capture({0, origin.handle}, Capture::announced);
    bed.machine.end_capture({0, origin.handle});
  };
  const auto is_over = [&] { return heap.between_captures([] {}); };
  fail_to_capture({stream_a});
  EXPECT_TRUE(is_over());
  for (const bool external : {false, true}) {
    std::async(std::launch::async, fail_to_capture, StreamRef{stream_b, external}).get();
    EXPECT_TRUE(is_over());
  }
  // An external stream can be asked only while a request names it.
  fail_to_capture({Stream{0x30}, true});
  EXPECT_FALSE(is_over());
  heap.allocate({.size = 512_B, .stream = {Stream{0x30}, true}});
  EXPECT_TRUE(is_over());
}

TEST_P(StreamOrder, AGraphsPagesNeverMoveOrGoIdle) {
  const Range block = captured(512_MiB);
  const auto physical = bed.device.physical(block);
  heap.trim();
  EXPECT_EQ(heap.stats().pinned_bytes, 512_MiB);
  EXPECT_THAT([&] { bed.written(768_MiB); }, fails_with(Code::out_of_memory, "512.00 MiB pinned"));
  const Range other = bed.written(512_MiB, stream_a, Tag{1});
  bed.device.write({0, stream_b}, block, Tag{2});
  EXPECT_TRUE(bed.device.physical(block) == physical);
  EXPECT_TRUE(bed.device.holds(other, Tag{1}));
}

TEST_P(StreamOrder, AReleasedPoolsPagesWaitForAReplayOnAnyStream) {
  bed.device.write({0, stream_b}, captured(1_GiB), Tag{1});
  heap.release_pool(pool);
  EXPECT_TRUE(bed.device.holds(bed.written(1_GiB, stream_a, Tag{2}), Tag{2}));
}

TEST_P(StreamOrder, ACaptureTakesNoPageThatEarlierWorkMayStillUse) {
  heap.free(bed.written(512_MiB, stream_a).start);
  bed.device.write({0, stream_b}, captured(512_MiB), Tag{1});
  EXPECT_EQ(bed.held(), 1_GiB);
}

TEST_P(StreamOrder, NothingMakesAnEventCallDuringACapture) {
  const Range shared = bed.written(64_MiB, stream_b);
  heap.record_stream(shared.start, {}, heap.driver());
  heap.free(bed.written(256_MiB, stream_b).start);
  const std::uint64_t event_calls = heap.stats().event_calls;
  bed.capture(stream_a, [&] {
    heap.free(shared.start);
    bed.written(128_MiB);
    heap.trim();
    EXPECT_THAT([&] { bed.written(1_GiB); }, fails_with(Code::out_of_memory, "during a graph capture"));
  });
  EXPECT_EQ(heap.stats().event_calls, event_calls);
  heap.trim();
  EXPECT_EQ(bed.held(), 128_MiB);
}

TEST_P(StreamOrder, SurvivesACaptureThatNobodyAnnounced) {
  heap.free(bed.written(256_MiB, stream_b).start);
  bed.machine.begin_capture({0, stream_a}, Capture::unannounced);
  const Range block{heap.allocate({.size = 512_MiB, .stream = {stream_a}}), 512_MiB};
  bed.machine.end_capture({0, stream_a});
  bed.device.write({0, stream_a}, block, Tag{1});
  EXPECT_TRUE(bed.device.holds(block, Tag{1}));
}

TEST_P(StreamOrder, ExplainsARefusalDuringACaptureThatNobodyAnnounced) {
  heap.free(bed.written(256_MiB, stream_b).start);
  bed.written(512_MiB, stream_b);
  bed.machine.begin_capture({0, stream_a}, Capture::unannounced);
  const auto too_much = [&] { heap.allocate({.size = 768_MiB, .stream = {stream_a}}); };
  EXPECT_THAT(too_much, fails_with(Code::out_of_memory, "Tried to allocate 768.00 MiB"));
  bed.machine.end_capture({0, stream_a});
  EXPECT_EQ(heap.stats().failures, 1U);
  bed.written(512_MiB, stream_a);
}

INSTANTIATE_TEST_SUITE_P(Heap, StreamOrder, ::testing::Bool(),
                         [](const auto& aliasing) { return aliasing.param ? "Aliasing" : "NoAliasing"; });

}  // namespace
}  // namespace pagewell::testing
