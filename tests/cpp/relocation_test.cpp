// Pages that move under a running program: splits, evictions and returns.
#include <filesystem>
#include <future>
#include <random>

#include "driver/cuda/peer_memory.h"
#include "driver/drivers.h"
#include "move/balancer.h"
#include "support/region_bed.h"

namespace pagewell::testing {
namespace {

using namespace std::chrono_literals;

constexpr Bytes page = pausable_capabilities.large_page;
constexpr Bytes piece = pausable_capabilities.small_page;

/// A heap behind a gate, with a limit. Each block has a tag of its own.
struct GatedBed : RegionBed {
  explicit GatedBed(Bytes limit, Bytes on_host = 0_B, bool drains = true) : RegionBed{pausable_capabilities} {
    device.add_gate(drains);
    heap->set_limit(limit);
    heap->set_spill_limit(on_host);
  }

  Range make(Bytes size) {
    const Range block{heap->allocate({.size = size}), size};
    use(block);
    return block;
  }

  std::vector<Range> make_many(std::size_t count, Bytes size) {
    std::vector<Range> blocks(count);
    for (Range& block : blocks) block = make(size);
    return blocks;
  }

  /// Returns how much of it the work found on the host.
  Bytes use(Range block) {
    if (device.name(block.start)) heap->balancer().note_use();
    device.write({}, block, tags[block.start].second = Tag{++last_tag});
    tags[block.start].first = block;
    return device.on_host(block);
  }

  /// A matrix product. Returns how much of its inputs it found on the host.
  Bytes multiply(Range left, Range right, Range out) {
    if (device.name(std::array{left.start, right.start, out.start}, true)) heap->balancer().note_use();
    return device.on_host(left) + device.on_host(right);
  }

  Bytes pass_over(const std::vector<Range>& blocks) {
    Bytes slow{};
    for (const Range block : blocks) slow += use(block);
    return slow;
  }

  void drop(Range block) {
    heap->free(block.start);
    tags.erase(block.start);
  }

  /// Fills `pages` large pages, and leaves one piece's worth alive in each.
  std::vector<Range> leave_survivors(std::size_t pages, RegionId region = {}) {
    heap->free(heap->allocate({.size = page * 3, .region = region}));  // From now on the lane uses large pages.
    std::vector<Range> all;
    for (std::size_t index = 0; index < pages * (page / piece); ++index) {
      all.push_back({heap->allocate({.size = piece, .region = region}), piece});
      use(all.back());
    }
    std::vector<Range> survivors;
    for (std::size_t index = 0; index < all.size(); ++index)
      index % (page / piece) == 1 ? survivors.push_back(all[index]) : drop(all[index]);
    return survivors;
  }

  [[nodiscard]] bool intact() const {
    return std::ranges::all_of(tags,
                               [this](const auto& one) { return device.holds(one.second.first, one.second.second); });
  }
  [[nodiscard]] Bytes spilled() const { return Bytes{heap->stats().spilled_bytes.current}; }
  [[nodiscard]] Bytes ever_spilled() const { return Bytes{heap->stats().spilled_bytes.added}; }

  std::map<Address, std::pair<Range, Tag>> tags;
  std::uint64_t last_tag = 0;
};

TEST(Splitting, SurvivorsMakeWayBeforeTheHeapFailsOrSpills) {
  for (const Bytes on_host : {0_B, page * 16}) {
    GatedBed bed{page * 8, on_host};
    bed.leave_survivors(8);
    EXPECT_EQ(bed.heap->stats().pages_split, 0U);
    bed.make(page * 6);
    EXPECT_TRUE(bed.intact());
    EXPECT_EQ(bed.ever_spilled(), 0_B);
    EXPECT_EQ(bed.heap->stats().highest_held_bytes, page * 8);
  }
}

TEST(Splitting, NothingIsSplitForARequestThatCannotFit) {
  GatedBed bed{page * 8};
  bed.leave_survivors(8);
  EXPECT_THAT([&] { bed.make(page * 7); }, fails_with(Code::out_of_memory));
  EXPECT_EQ(bed.device.stops(), 0U);
}

TEST(Splitting, ItWorksOnADeviceThatIsFullToTheLastByte) {
  GatedBed bed{1_GiB};
  const std::size_t pages = bed.device.total() / page;
  bed.leave_survivors(pages);
  bed.make(page * (pages / 2));
  EXPECT_TRUE(bed.intact());
  EXPECT_EQ(bed.spilled(), 0_B);
}

TEST(Splitting, ABlockEndsOnSmallPagesAtTheLimitWithNoGate) {
  Testbed bed{cuda_capabilities, 1_GiB};
  bed.heap->set_limit(120_MiB);
  for (int count = 0; count < 3; ++count) bed.written(40_MiB);
  EXPECT_EQ(bed.held(), 120_MiB);
}

TEST(Splitting, ANeighbourGetsTheRoomAndSharedBlocksStay) {
  GatedBed bed{page * 8};
  const std::vector<Range> survivors = bed.leave_survivors(8);
  bed.heap->end_lease(bed.heap->lease(survivors[0].start, "a reader").value().id);
  bed.heap->expose(survivors[1]);
  bed.heap->balancer().compact();
  EXPECT_EQ(bed.held(), page * 2 + piece * 6);
  EXPECT_TRUE(bed.intact());
}

TEST(Splitting, SplitSlotsPauseResumeInTheSameRoomAndAreJoinedOnceEmpty) {
  GatedBed bed{page * 8};
  const std::vector<Range> survivors = bed.leave_survivors(8, bed.regions.define({.tag = "state", .retain = true}).id);
  for (const bool split : {false, true, true}) {
    if (split) bed.heap->balancer().compact();
    if (split) bed.heap->set_limit(piece * 8);
    bed.regions.pause({});
    bed.regions.resume({});
    EXPECT_TRUE(bed.intact());
  }
  for (const Range survivor : survivors) bed.drop(survivor);
  bed.regions.drop_retained();
  bed.heap->trim();
  EXPECT_EQ(bed.device.usage().reservations, 0U);
}

TEST(Splitting, AResumeThatLacksRoomSplitsOtherPages) {
  GatedBed bed{page * 8};
  const Range weights = bed.in({.tag = "weights"}, page * 5, Tag{1000});
  bed.regions.pause({});
  bed.leave_survivors(8);
  bed.regions.resume({});
  EXPECT_TRUE(bed.intact() && bed.device.holds(weights, Tag{1000}));
}

TEST(Splitting, RandomSurvivorsFitInLittleMoreThanTheyNeed) {
  std::uint64_t splits = 0;
  for (std::uint32_t seed = 0; seed < 6; ++seed) {
    constexpr Bytes most_live = 1536_MiB;
    Testbed bed{cuda_capabilities, 80_GiB};
    bed.device.add_gate();
    bed.heap->set_limit(most_live * 115 / 100 + 128_MiB);
    std::mt19937 random{seed};
    std::vector<Range> blocks;
    Bytes live{};
    for (int phase = 0; phase < 6; ++phase) {
      // Each phase's blocks are too large for most of the holes that the one before has left.
      const Bytes least = 3_MiB * (1U << static_cast<unsigned>(phase));
      for (Bytes size{}; size = least + Bytes{random() % raw(least)}, live + size <= most_live; live += size) {
        blocks.push_back(bed.written(size, Stream{std::uintptr_t{16} * (random() % (seed + 1))}));
      }
      std::shuffle(blocks.begin(), blocks.end(), random);
      for (; live > most_live / (2 + seed % 3); blocks.pop_back()) {
        bed.heap->free(blocks.back().start);
        live -= blocks.back().size;
      }
    }
    splits += bed.heap->stats().pages_split;
  }
  EXPECT_GT(splits, 20U);
}

TEST(Eviction, ASpikeDisplacesTheColdestAndTheyReturnAtTheirNextUse) {
  GatedBed bed{page * 24, page * 32};
  const std::vector<Range> state = bed.make_many(4, page * 3);
  const std::vector<Range> weights = bed.make_many(4, page * 3);
  for (int pass = 0; pass < 3; ++pass) bed.pass_over(weights);
  const Range spike = bed.make(page * 6);
  EXPECT_EQ(bed.device.on_host(spike) + bed.pass_over(weights), 0_B);
  EXPECT_EQ(bed.device.on_host(state[0]) + bed.device.on_host(state[1]), page * 6);
  for (int pass = 0; pass < 3; ++pass) bed.pass_over(weights);
  bed.drop(spike);
  EXPECT_TRUE(bed.intact());
  EXPECT_EQ(bed.pass_over(state), 0_B);
  EXPECT_TRUE(bed.intact());
}

/// A full heap whose `cold` blocks were last used long ago, and which has as many idle host pages.
struct ColdBed : GatedBed {
  ColdBed() : GatedBed{page * 24, page * 32}, cold{make_many(2, page * 3)}, hot{make_many(6, page * 3)} {
    for (int pass = 0; pass < 4; ++pass) pass_over(hot);
    while (heap->stock_host_page(page * 6)) {
    }
  }

  void finish_work() { machine.synchronize({}); }
  void copy_ahead() { heap->balancer().copy_ahead(clock += 1s); }
  /// Returns how much was copied out during the stop.
  Bytes spike() {
    const Bytes before = device.copied_out();
    const Range block = make(page * 6);
    EXPECT_EQ(device.on_host(cold[0]) + device.on_host(cold[1]), page * 6);
    drop(block);
    return device.copied_out() - before;
  }

  std::vector<Range> cold;
  std::vector<Range> hot;
  Balancer::Clock::time_point clock{};
};

TEST(HostCopies, ColdPagesAreCopiedWithNoStopAndThenOnlyRemapped) {
  ColdBed bed;
  bed.finish_work();
  bed.pass_over(bed.hot);
  bed.copy_ahead();
  const std::uint64_t calls = bed.heap->stats().driver_calls;
  bed.copy_ahead();
  EXPECT_EQ(bed.heap->stats().driver_calls, calls);
  EXPECT_EQ(bed.device.stops(), 0U);
  EXPECT_EQ(bed.spike(), 0_B);
  EXPECT_TRUE(bed.intact());
}

TEST(HostCopies, ATornCopyIsNotUsed) {
  ColdBed bed;
  bed.copy_ahead();
  EXPECT_EQ(bed.spike(), page * 6);
  EXPECT_TRUE(bed.intact());
}

TEST(HostCopies, AWriteThatTheGateMissedIsKept) {
  ColdBed bed;
  bed.finish_work();
  bed.copy_ahead();
  bed.device.write({}, bed.cold[1], bed.tags[bed.cold[1].start].second = Tag{1000});
  EXPECT_EQ(bed.spike(), page * 3);
  EXPECT_TRUE(bed.intact());
}

TEST(HostCopies, APageThatReturnsLeavesACopyUntilItsHostPageIsUsed) {
  ColdBed bed;
  EXPECT_EQ(bed.spike(), page * 6);
  bed.heap->unspill();
  EXPECT_EQ(bed.spike(), 0_B);
  bed.heap->unspill();
  bed.heap->release_host_pages();
  EXPECT_EQ(bed.spike(), page * 6);
  EXPECT_TRUE(bed.intact());
}

TEST(HostCopies, BlocksAreFreedWrittenAndAllocatedDuringACopy) {
  ColdBed bed;
  bed.finish_work();
  bed.device.during_next_copy([&] {
    bed.drop(bed.cold[0]);
    bed.use(bed.cold[1]);
    bed.drop(bed.hot[0]);
    bed.make(page * 2);
  });
  bed.copy_ahead();
  bed.heap->check();
  bed.make(page * 12);
  EXPECT_TRUE(bed.intact());
}

TEST(HostCopies, ARequestAtTheLimitWaitsForThePagesThatACopyHolds) {
  ColdBed bed;
  bed.heap->set_spill_limit(0_B);
  const RegionId other = bed.regions.define({.tag = "other"}).id;
  std::future<Address> block;
  bed.device.during_next_copy([&] {
    bed.drop(bed.cold[0]);
    block = std::async(std::launch::async, [&] { return bed.heap->allocate({.size = page * 3, .region = other}); });
    block.wait_for(100ms);
  });
  bed.copy_ahead();
  EXPECT_NO_THROW(block.get());
}

TEST(HostCopies, FailingAnyOneDriverCallLosesNothing) {
  for (std::uint64_t call = 0;; ++call) {
    ColdBed bed;
    bed.finish_work();
    bed.machine.inject(Fault{.call = call});
    bed.copy_ahead();
    attempt([&] { bed.make(page * 6); });
    bed.machine.inject(std::nullopt);
    ASSERT_TRUE(bed.intact()) << "call " << call;
    if (bed.machine.failed_calls() == 0) break;
  }
}

TEST(Eviction, TwoModelsInTurnSoonChangePlacesAtTheFirstUse) {
  GatedBed bed{page * 40, page * 40};
  const std::array models{bed.make_many(10, page * 3), bed.make_many(10, page * 3)};
  for (int turn = 0; turn < 4; ++turn) {
    for (int pass = 0; pass < 20; ++pass) {
      const Bytes slow = bed.pass_over(models.at(turn % 2));
      const int slow_passes = turn == 0 ? 3 : turn == 1 ? 1 : 0;
      ASSERT_TRUE(slow == 0_B || pass < slow_passes) << "turn " << turn << ", pass " << pass << ": " << slow;
    }
    EXPECT_TRUE(bed.intact());
  }
}

/// A loop that fills the device, and then a block that starts on the host.
struct SpilledBed : GatedBed {
  SpilledBed() : GatedBed{page * 30, page * 40}, layers{make_many(7, page * 3)}, large{make(page * 9)} {
    for (int pass = 0; pass < 3; ++pass) {
      pass_over(layers);
      use(large);
    }
    spilled_block = {heap->allocate({.size = page * 3}), page * 3};
    EXPECT_EQ(device.on_host(spilled_block), page * 3);
  }

  std::vector<Range> layers;
  Range large;
  Range spilled_block;
};

TEST(Eviction, AProductGetsBackAnInputThatWasJustWritten) {
  SpilledBed bed;
  bed.use(bed.spilled_block);
  EXPECT_EQ(bed.multiply(bed.spilled_block, bed.layers[6], bed.spilled_block), 0_B);
  EXPECT_TRUE(bed.intact());
}

TEST(Eviction, AProductGetsBackAWeightOnlyIfItsOtherBlocksAreLarger) {
  for (const bool decoding : {true, false}) {
    SpilledBed bed;
    bed.use(bed.spilled_block);
    for (int pass = 0; pass < 2; ++pass) {
      bed.pass_over(bed.layers);
      bed.use(bed.large);
    }
    for (int later = 0; later < 3; ++later) bed.use(bed.large);
    const Range other = decoding ? bed.layers[6] : bed.large;
    EXPECT_EQ(bed.multiply(other, bed.spilled_block, other) == 0_B, !decoding);
    EXPECT_TRUE(bed.intact());
  }
}

TEST(Eviction, AttentionLeavesALastingCacheOnTheHost) {
  SpilledBed bed;
  bed.drop(bed.layers[0]);
  for (int token = 0; token < 40; ++token) bed.drop(bed.make(page * 3));
  const Range query = bed.make(page * 3);
  bed.use(bed.spilled_block);
  EXPECT_EQ(bed.multiply(query, bed.spilled_block, query), page * 3);
}

TEST(Eviction, ProductsInALoopOverMoreThanFitsMoveLittleMoreThanTheExcess) {
  GatedBed bed{page * 45, page * 40};
  const Range state = bed.make(page * 12);
  const std::vector<Range> layers = bed.make_many(12, page * 3);
  const auto pass = [&] {
    for (const Range layer : layers) {
      bed.multiply(state, layer, state);
      for (int between = 0; between < 3; ++between) bed.use(state);
    }
  };
  for (int warm = 0; warm < 3; ++warm) pass();
  const std::uint64_t stops = bed.device.stops();
  for (int steady = 0; steady < 10; ++steady) pass();
  EXPECT_LE(bed.device.stops() - stops, 20U);
  EXPECT_TRUE(bed.intact());
}

TEST(Eviction, AProductWritesItsOutputWhereItIs) {
  SpilledBed bed;
  bed.multiply(bed.large, bed.layers[6], bed.spilled_block);
  EXPECT_EQ(bed.device.stops(), 0U);
}

TEST(Eviction, AModelThatIsUsedOnceInAWhileStaysOnTheHost) {
  GatedBed bed{page * 40, page * 40};
  const std::array models{bed.make_many(10, page * 3), bed.make_many(10, page * 3)};
  for (int turn = 0; turn < 5; ++turn) {
    const std::uint64_t stops = bed.device.stops();
    for (int pass = 0; pass < 40; ++pass) bed.pass_over(models[0]);
    bed.pass_over(models[1]);
    EXPECT_TRUE(turn < 2 || bed.device.stops() == stops) << "turn " << turn;
  }
}

TEST(Eviction, ALoopOverMoreThanFitsLeavesItsPagesWhereTheyAre) {
  GatedBed bed{page * 51, page * 40};
  const std::vector<Range> layers = bed.make_many(20, page * 3);
  const auto pass = [&] {
    for (const Range layer : layers) {
      const Range output = bed.make(page * 3);
      bed.use(layer);
      bed.drop(output);
    }
  };
  for (int warm = 0; warm < 4; ++warm) pass();
  const std::uint64_t stops = bed.device.stops();
  for (int steady = 0; steady < 4; ++steady) pass();
  EXPECT_EQ(bed.device.stops(), stops);
  EXPECT_TRUE(bed.intact());
}

/// How much of a loop's pages makes way for a spike, after one that was used so often.
Bytes evicted_after_a_spike_with(int uses) {
  GatedBed bed{page * 24, page * 40};
  const std::vector<Range> layers = bed.make_many(8, page * 3);
  for (int pass = 0; pass < 3; ++pass) bed.pass_over(layers);
  const Range spike = bed.make(page * 8);
  for (int use = 1; use < uses; ++use) bed.use(spike);
  bed.drop(spike);
  bed.pass_over(layers);
  const Bytes before = bed.device.copied_out();
  bed.make(page * 8);
  EXPECT_TRUE(bed.intact());
  return bed.device.copied_out() - before;
}

TEST(Eviction, TheLoopMakesWayOnlyForSpikesThatAreReadOften) {
  EXPECT_NE(evicted_after_a_spike_with(6), 0_B);
  EXPECT_EQ(evicted_after_a_spike_with(2), 0_B);
}

TEST(Eviction, UnusedPagesReturnOnceTheRoomHasLasted) {
  GatedBed bed{page * 24, page * 32};
  bed.make_many(8, page * 3);
  bed.drop(bed.make(page * 6));
  const Balancer::Clock::time_point start{};
  bed.heap->balancer().review(start);
  bed.heap->balancer().review(start + 900ms);
  EXPECT_EQ(bed.spilled(), page * 6);
  bed.heap->balancer().review(start + 1s);
  EXPECT_EQ(bed.spilled(), 0_B);
  EXPECT_TRUE(bed.intact());
}

TEST(Eviction, AnEvictedBlockCanBeSharedAndAnEvictedRegionResumes) {
  GatedBed bed{page * 24, page * 32};
  const Range weights = bed.in({.tag = "weights"}, page * 6, Tag{1000});
  const std::vector<Range> others = bed.make_many(9, page * 3);
  ASSERT_EQ(bed.device.on_host(weights), page * 6);
  bed.regions.pause({});
  bed.regions.resume({});
  const Lease lease = bed.heap->lease(weights.start, "a reader").value();
  EXPECT_EQ(bed.device.on_host(weights), 0_B);
  EXPECT_TRUE(bed.intact() && bed.device.holds(weights, Tag{1000}));
  bed.heap->end_lease(lease.id);
}

TEST(Eviction, AResumeAndAPoolTakeBackTheRoomThatReturnsHaveFilled) {
  GatedBed bed{page * 24, page * 32};
  const Range weights = bed.in({.tag = "weights"}, page * 12, Tag{1000});
  bed.regions.pause({});
  bed.make_many(8, page * 3);
  bed.regions.resume({});
  bed.heap->acquire_pool({0, 1});
  EXPECT_EQ(bed.device.on_host(bed.written(page * 3, {}, {}, {0, 1})), 0_B);
  EXPECT_TRUE(bed.intact() && bed.device.holds(weights, Tag{1000}));
}

TEST(Eviction, IdleHostPagesOfAnotherSizeDoNotUseUpTheLimit) {
  GatedBed bed{page * 3, page * 3};
  const Range resident = bed.make(page * 3);
  bed.heap->expose(resident);
  bed.drop(bed.make(page * 3));
  bed.device.finish_all();
  EXPECT_EQ(bed.device.on_host(bed.make(piece / 2)), piece / 2);
}

TEST(Splitting, ItWaitsForTheWorkOfEveryDevice) {
  GatedBed bed{page * 8, 0_B, false};
  bed.heap->balancer().set_siblings([&] { return std::vector<const Balancer*>{&bed.second.balancer()}; });
  bed.leave_survivors(8);
  bed.device.finish_all();
  bed.second_device.write({1, {}}, {bed.second.allocate({.size = piece}), piece}, Tag{});
  bed.heap->balancer().compact();
  EXPECT_EQ(bed.heap->stats().pages_split, 0U);
  bed.second_device.finish_all();
  bed.heap->balancer().compact();
  EXPECT_EQ(bed.heap->stats().pages_split, 8U);
}

TEST(Eviction, WorkThatWaitsForHeldWorkOnlyDelaysAReturn) {
  GatedBed bed{page * 24, page * 32, false};
  const std::vector<Range> blocks = bed.make_many(8, page * 3);
  bed.drop(bed.make(page * 3));
  bed.machine.stall({});
  for (int pass = 0; pass < 30; ++pass) bed.use(blocks.back());
  EXPECT_EQ(bed.use(blocks.front()), page * 3);
  EXPECT_TRUE(bed.intact());
}

/// Splits, evicts, swaps and brings back.
void move_in_every_way(GatedBed& bed) {
  const std::vector<Range> survivors = bed.leave_survivors(4);
  const std::vector<Range> first = bed.make_many(4, page * 3);
  const std::vector<Range> second = bed.make_many(4, page * 3);
  for (int pass = 0; pass < 3; ++pass) bed.pass_over(first);
  for (const Range block : second) bed.drop(block);
  bed.heap->unspill();
}

TEST(Relocation, FailingAnyOneDriverCallLosesNothing) {
  for (std::uint64_t call = 0;; ++call) {
    GatedBed bed{page * 16, page * 32};
    bed.machine.inject(Fault{.call = call, .exhaustion = call % 2 == 0});
    attempt([&] { move_in_every_way(bed); });
    bed.machine.inject(std::nullopt);
    ASSERT_TRUE(bed.intact()) << "call " << call;
    if (bed.machine.failed_calls() != 0) continue;
    EXPECT_TRUE(bed.heap->stats().pages_split != 0 && bed.ever_spilled() != 0_B && bed.spilled() == 0_B);
    break;
  }
}

TEST(Relocation, ADriverThatFailsForGoodInMidMoveEndsAllUseOfTheDevice) {
  FakeMachine machine;
  FakeDevice device{machine, 0, pausable_capabilities, 1_MiB};
  device.add_gate();
  Heap heap{device.open_driver()};
  heap.set_limit(page * 3);
  heap.set_spill_limit(page * 3);
  const Address rival = heap.allocate({.size = page * 3});
  heap.allocate({.size = page * 3});
  heap.free(rival);
  device.during_next_copy([&] { device.during_next_copy([&] { machine.inject(Fault{.call = 0, .lasting = true}); }); });
  EXPECT_THAT([&] { heap.unspill(); }, fails_with(Code::damaged, "Restart the program"));
  EXPECT_TRUE(device.abandoned());
  EXPECT_THROW(heap.allocate({.size = page * 3}), Barrier::Abandoned);
}

TEST(Relocation, PagesThatANetworkCardMayHavePinnedAreRecognised) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path{::testing::TempDir()} / concat("pagewell-pinners-", getpid());
  fs::create_directories(root / "proc/self/fd");
  fs::create_symlink("/dev/infiniband/uverbs3", root / "proc/self/fd/7");
  EXPECT_FALSE(cuda::may_be_pinned_by_others(root));
  fs::create_directories(root / "sys/module/gdrdrv");
  EXPECT_FALSE(cuda::may_be_pinned_by_others(root));
  fs::create_directories(root / "sys/module/nvidia_peermem");
  EXPECT_TRUE(cuda::may_be_pinned_by_others(root));
  fs::remove_all(root);
}

TEST(GiantPages, OnlyALargeRegionThatGrowsGetsThem) {
  RegionBed bed{cuda_capabilities, 80_GiB};
  const auto page_under = [&](Range block) { return bed.device.pages_under(block).back().range.size; };
  EXPECT_EQ(page_under(bed.written(4_GiB)), 32_MiB);
  EXPECT_EQ(page_under(bed.in({.tag = "state"}, 1_GiB, Tag{1})), 32_MiB);
  const Range second = bed.in({.tag = "state"}, 1_GiB, Tag{2});
  EXPECT_EQ(page_under(second), 128_MiB);
  bed.heap->free(second.start);
  EXPECT_EQ(page_under(bed.in({.tag = "state"}, 1_GiB, Tag{3})), 32_MiB);
}

TEST(Packing, ARetainedBackupFollowsContentsThatGrowAndShrink) {
  for (const Keep keep : {Keep::host, Keep::disk}) {
    RegionBed bed{pausable_capabilities};
    bed.device.compress();
    const Range block = bed.in({.tag = "weights", .keep = keep, .retain = true}, page * 3, Tag{1});
    for (const std::uint64_t parts : {1U, 24U, 96U, 3U}) {
      const auto part = [&](std::uint64_t index) {
        return Range{block.start + block.size / parts * index, block.size / parts};
      };
      for (std::uint64_t index = 0; index < parts; ++index) bed.device.write({}, part(index), Tag{parts + index});
      const Bytes before = bed.device.copied_out();
      bed.regions.pause({});
      EXPECT_EQ(bed.device.copied_out() - before < block.size, parts != 96);
      bed.regions.resume({});
      for (std::uint64_t index = 0; index < parts; ++index)
        ASSERT_TRUE(bed.device.holds(part(index), Tag{parts + index}));
    }
  }
}

}  // namespace
}  // namespace pagewell::testing
