// Who goes next, and who makes room.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "turns/policy.h"
#include "turns/turn.h"

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;

constexpr DeviceKey gpu{1};
constexpr Time now{1000s};

/// It is busy, and within its slices.
Standing holder(std::uint64_t id, Bytes movable) {
  return {.process = id,
          .command = id,
          .written = now,
          .last_active = now,
          .idle_after = 100ms,
          .slice_end = now + 5s,
          .short_slice_end = now + 1s,
          .holdings = {{{.device = gpu, .movable = movable}}}};
}

Standing waiter(std::uint64_t id, Bytes wanted, Time place) {
  Standing one = holder(id, 0_B);
  one.waits = 1;
  one.place = place;
  one.holdings.front().wanted = wanted;
  return one;
}

Outlook look(const Standing& mine, const std::vector<Neighbour>& others, Duration later = {}) {
  return outlook_for(mine, others, gpu, now, now + later);
}

TEST(TurnPolicy, TheLongestIdleGiveJustEnough) {
  Standing recent = holder(2, 10_GiB);
  Standing oldest = holder(3, 4_GiB);
  recent.last_active = now - 1s;
  oldest.last_active = now - 1h;
  const Outlook outlook = look(waiter(1, 5_GiB, now), {{recent}, {oldest}, {holder(4, 8_GiB)}});
  EXPECT_THAT(outlook.orders(5_GiB), ElementsAre(Order{3, gpu, 0_B}, Order{2, gpu, 9_GiB}));
  EXPECT_EQ(outlook.later, 8_GiB);
}

TEST(TurnPolicy, ABusyProgramKeepsItsSliceButForAnOccasionalRequest) {
  Standing mine = waiter(1, 1_GiB, now);
  Standing busy = holder(2, 2_GiB);
  busy.last_active = now + 2s;
  EXPECT_EQ(look(mine, {{busy}}, 2s).now, 0_B);
  mine.occasional = 1;
  EXPECT_EQ(look(mine, {{busy}}, 2s).now, 2_GiB);
  busy.last_active = now + 500ms;
  EXPECT_EQ(look(mine, {{busy}}, 500ms).now, 0_B);
}

TEST(TurnPolicy, NobodyTakesFromOneWhoIsAheadOrFromItsOwnCommand) {
  Standing ahead = waiter(2, 3_GiB, now - 1s);
  ahead.phase = Phase::stopped;
  ahead.holdings.front().movable = 1_GiB;
  Standing kin = holder(3, 7_GiB);
  kin.command = 1;
  const Outlook outlook = look(waiter(1, 1_GiB, now), {{ahead}, {kin}}, 1h);
  EXPECT_EQ(outlook.ahead, 3_GiB);
  EXPECT_EQ(outlook.now + outlook.stuck, 0_B);
  EXPECT_EQ(outlook.later, 1_GiB);
}

TEST(TurnPolicy, OneSilentRankKeepsItsCommandsMemoryAndLosesItsPlace) {
  Standing rank = holder(3, 2_GiB);
  rank.command = 2;
  Standing silent = waiter(2, 3_GiB, now - 1s);
  silent.orders.front() = {.process = 1, .device = gpu};
  const Standing mine = waiter(1, 1_GiB, now);
  const std::vector<Neighbour> others{{silent, Liveness::silent}, {rank}};
  EXPECT_EQ(look(mine, others, 1h).stuck, 2_GiB);
  EXPECT_EQ(look(mine, others, 1h).ahead, 0_B);
  EXPECT_FALSE(kin_of(mine, others, now).ordered);
}

TEST(TurnPolicy, ASliceFollowsWhatItsSwitchCost) {
  Turn turn{{}, now};
  turn.wait(false, now);
  turn.note_moving(now + 3s);
  EXPECT_EQ(turn.end_wait(now + 3500ms), 3500ms);
  Standing standing;
  turn.describe(standing);
  EXPECT_EQ(standing.slice_end, now + 3500ms + 8s);
  EXPECT_EQ(standing.short_slice_end, now + 3500ms + 750ms);
}

TEST(TurnPolicy, ALongMoveIsNoRest) {
  for (const bool rested : {false, true}) {
    Turn turn{{}, now};
    turn.note_activity(now + 1s);
    turn.note_rest(rested ? 1s : 0s);
    turn.note_activity(now + 2s);
    turn.wait(false, now + 2s);
    Standing standing;
    turn.describe(standing);
    EXPECT_EQ(standing.occasional != 0, rested);
  }
}

TEST(TurnPolicy, ARecordThatIsTornOrOutOfRangeIsNotRead) {
  Standing one = holder(1, 1_GiB);
  Record record = encode(one);
  EXPECT_TRUE(decode(record));
  record.back() ^= std::byte{1};
  EXPECT_FALSE(decode(record));
  one.slice_end = Time::max();
  EXPECT_FALSE(decode(encode(one)));
  EXPECT_FALSE(decode(Record{}));
}

}  // namespace
}  // namespace pagewell::turns
