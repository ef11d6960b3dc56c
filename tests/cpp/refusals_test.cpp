// Requests that the heap cannot or must not meet.
#include <vector>

#include "driver/drivers.h"
#include "support/testbed.h"

namespace pagewell::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr PoolId pool{0, 1};

std::vector<Segment> segments_of(const Heap& heap) {
  std::vector<Segment> segments;
  heap.inspect([&](std::vector<Segment> seen) { segments = std::move(seen); });
  return segments;
}

TEST(OutOfMemory, NamesTheRequestTheBytesTheLimitAndARemedy) {
  Testbed bed{cuda_capabilities, 8_GiB};
  bed.heap->acquire_pool(pool);
  bed.heap->free(bed.written(256_MiB, stream_a, {}, pool).start);
  bed.written(512_MiB);
  bed.heap->free(bed.written(96_MiB).start);
  bed.heap->set_limit(1_GiB);
  const auto before = segments_of(*bed.heap);

  EXPECT_THAT([&] { bed.written(768_MiB); },
              ThrowsMessage<Error>(AllOf(HasSubstr("768.00 MiB on fake:0"), HasSubstr("512.00 MiB live"),
                                         HasSubstr("96.00 MiB idle"), HasSubstr("256.00 MiB pinned"),
                                         HasSubstr("limit of 1.00 GiB"), HasSubstr("raise the limit"))));
  EXPECT_TRUE(segments_of(*bed.heap) == before);
  EXPECT_EQ(bed.heap->stats().failures, 1U);
  bed.heap->set_limit(std::nullopt);
  bed.written(768_MiB);
}

TEST(OutOfMemory, SuggestsSpillOnlyWhereItWouldHelp) {
  Testbed bed{pausable_capabilities, 1_GiB};
  const Bytes page = pausable_capabilities.large_page;
  bed.heap->set_limit(page);
  bed.heap->acquire_pool(pool);
  const auto suggests_nothing = ThrowsMessage<Error>(::testing::Not(HasSubstr("--spill")));
  EXPECT_THAT([&] { bed.written(page * 4); }, fails_with(Code::out_of_memory, "--spill"));
  EXPECT_THAT([&] { bed.written(page * 4, {}, {}, pool); }, suggests_nothing);
  bed.heap->set_spill_limit(page);
  EXPECT_THAT([&] { bed.written(page * 4); }, suggests_nothing);
}

TEST(OutOfMemory, BlamesOtherProgramsWhenTheyFillTheDevice) {
  Testbed bed{cuda_capabilities, 1_GiB};
  const auto other = bed.device.open_source();
  const Range theirs{other->allocate(768_MiB, {}), 768_MiB};
  EXPECT_THAT([&] { bed.written(512_MiB); },
              ThrowsMessage<Error>(
                  AllOf(HasSubstr("full"), HasSubstr("768.00 MiB is in use outside"), HasSubstr("other programs"))));
  EXPECT_EQ(bed.held(), 0_B);
  other->free(theirs);
  bed.written(512_MiB);
}

TEST(OutOfMemory, WaitsForRecordedStreamsBeforeItGivesUp) {
  Testbed bed{cuda_capabilities, 1_GiB};
  const Range block = bed.written(1_GiB, stream_a, Tag{1});
  bed.machine.order({0, stream_b}, bed.machine.queued({0, stream_a}));
  bed.device.read({0, stream_b}, block, Tag{1});
  bed.heap->record_stream(block.start, {stream_b}, bed.heap->driver());
  bed.heap->free(block.start);
  bed.written(1_GiB, stream_a);
  EXPECT_EQ(bed.heap->stats().retries, 1U);
}

TEST(OutOfMemory, BorrowsFromAPoolOnlyOnceItIsLent) {
  Testbed bed{cuda_capabilities, 1_GiB};
  bed.heap->acquire_pool(pool);
  bed.heap->free(bed.written(1_GiB, {}, {}, pool).start);
  EXPECT_THAT([&] { bed.written(100_MiB); }, fails_with(Code::out_of_memory, "memory pools"));
  bed.heap->lend_pool(pool, true);
  bed.written(100_MiB);
}

TEST(Sizes, ZeroTakesNothing) {
  Testbed bed{cuda_capabilities, 1_GiB};
  EXPECT_EQ(bed.heap->allocate({}), Address{});
  EXPECT_EQ(bed.heap->free(Address{}), 0_B);
  EXPECT_EQ(bed.heap->stats().driver_calls, 0U);
  EXPECT_EQ(bed.heap->stats().owned_blocks.all.added, 0U);
}

TEST(Sizes, AbsurdOnesAreRefusedWithNoWork) {
  Testbed bed{cuda_capabilities, 80_GiB};
  Heap host{open_host_driver()};
  const std::uint64_t top = ~std::uint64_t{0};
  for (Heap* heap : {&*bed.heap, &host}) {
    for (const std::uint64_t size : {top, top - 511, top / 2, (top / 2) + 1, top >> 12U}) {
      EXPECT_THAT([&] { heap->allocate({.size = Bytes{size}}); },
                  fails_with(Code::out_of_memory, "Check how the size"));
    }
    EXPECT_EQ(heap->stats().driver_calls, 0U);
  }
}

TEST(Sizes, NoBlockPassesTheLargestReservation) {
  Capabilities capabilities = cuda_capabilities;
  capabilities.largest_reservation = 1_GiB;
  Testbed bed{capabilities, 8_GiB};
  for (int i = 0; i < 3; ++i) bed.written(1_GiB);
  EXPECT_THAT([&] { bed.written(1_GiB + 1_B); }, fails_with(Code::out_of_memory, "exceed 1.00 GiB"));
}

TEST(Pools, UnknownOnesAreRefused) {
  Testbed bed{tiny_capabilities, 1_MiB};
  EXPECT_THAT([&] { bed.written(1_B, {}, {}, pool); }, fails_with(Code::invalid_argument, "does not exist"));
  EXPECT_THAT([&] { bed.heap->acquire_pool({}); }, fails_with(Code::invalid_argument));
  bed.heap->acquire_pool(pool);
  bed.written(1_B, {}, {}, pool);
  bed.heap->release_pool(pool);
  EXPECT_THAT([&] { bed.written(1_B, {}, {}, pool); }, fails_with(Code::invalid_argument, "does not exist"));
  EXPECT_THAT([&] { bed.heap->release_pool(pool); }, fails_with(Code::invalid_argument));
}

TEST(Pools, AnotherPoolsCheckpointIsRefused) {
  Testbed bed{tiny_capabilities, 1_MiB};
  const PoolId other{0, 2};
  for (const PoolId id : {pool, other}) {
    bed.heap->acquire_pool(id);
    bed.written(1_KiB, {}, {}, id);
  }
  const auto before = segments_of(*bed.heap);
  EXPECT_THAT([&] { bed.heap->restore_pool(pool, bed.heap->pool_blocks(other)); }, fails_with(Code::invalid_argument));
  EXPECT_TRUE(segments_of(*bed.heap) == before);
}

TEST(Pools, ACheckpointWithOverlappingBlocksIsRefused) {
  Testbed bed{tiny_capabilities, 1_MiB};
  bed.heap->acquire_pool(pool);
  bed.written(1_KiB, {}, {}, pool);
  const std::vector<Block> twice(2, bed.heap->pool_blocks(pool).at(0));
  const auto before = segments_of(*bed.heap);
  EXPECT_THAT([&] { bed.heap->restore_pool(pool, twice); }, fails_with(Code::invalid_argument));
  EXPECT_TRUE(segments_of(*bed.heap) == before);
}

TEST(AllocateAt, TakesOnlyFreeAddressesOfTheSameStreamAndPool) {
  Testbed bed{tiny_capabilities, 1_MiB};
  bed.heap->acquire_pool(pool);
  const Range block = bed.written(2_KiB, stream_a, {}, pool);
  const Request request{.size = block.size, .stream = {stream_a}, .pool = pool};
  const auto refused = fails_with(Code::invalid_argument, "not free memory");
  EXPECT_THAT([&] { bed.heap->allocate_at(request, block.start); }, refused);
  bed.heap->free(block.start);
  EXPECT_THAT([&] { bed.heap->allocate_at({block.size, {stream_b}, pool}, block.start); }, refused);
  EXPECT_THAT([&] { bed.heap->allocate_at(request, block.start + 1_B); }, refused);
  EXPECT_THAT([&] { bed.heap->allocate_at(request, block.start + 64_KiB); }, refused);
  EXPECT_EQ(bed.heap->allocate_at(request, block.start), block.start);
}

}  // namespace
}  // namespace pagewell::testing
