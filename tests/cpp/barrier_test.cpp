#include "base/barrier.h"

#include <gtest/gtest.h>

#include <future>
#include <optional>

namespace pagewell {
namespace {

using namespace std::chrono_literals;

/// The counts are plain numbers, so ThreadSanitizer sees any call that gets past a closed barrier.
TEST(Barrier, NoCallIsUnderWayWhileItIsClosed) {
  Barrier barrier;
  std::array<std::uint64_t, 8> begun{};
  std::array<std::uint64_t, 8> ended{};
  std::array<std::jthread, 8> callers;
  for (std::size_t index = 0; index < begun.size(); ++index) {
    callers[index] = std::jthread([&, index](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const Barrier::Pass pass{barrier};
        ++begun[index];
        std::this_thread::yield();
        ++ended[index];
      }
    });
  }
  int closings = 0;
  const auto close_often = [&] {
    for (int round = 0; round < 50; ++round) {
      barrier.await_calls(60s);
      ASSERT_TRUE(barrier.close(60s));
      EXPECT_EQ(begun, ended);
      ++closings;
      barrier.open();
    }
  };
  {
    const std::jthread other{close_often};
    close_often();
  }
  EXPECT_EQ(closings, 100);
}

TEST(Barrier, ACallThatWaitsForHeldWorkMakesItOpenAgain) {
  Barrier barrier;
  const Barrier::Pass stuck{barrier};
  EXPECT_FALSE(barrier.close(1ms));
  auto later = std::async(std::launch::async, [&] { const Barrier::Pass pass{barrier}; });
  EXPECT_EQ(later.wait_for(60s), std::future_status::ready);
}

TEST(Barrier, AwaitingOutlastsEarlierCallsAndHoldsNoneBack) {
  Barrier barrier;
  std::optional<Barrier::Pass> earlier{barrier};
  auto awaited = std::async(std::launch::async, [&] { barrier.await_calls(60s); });
  EXPECT_EQ(awaited.wait_for(20ms), std::future_status::timeout);
  {
    const Barrier::Pass later{barrier};
  }
  earlier.reset();
  EXPECT_EQ(awaited.wait_for(50s), std::future_status::ready);
}

TEST(Barrier, ItAdmitsOnlyAsManyCallsAsItIsTold) {
  Barrier barrier;
  std::atomic<int> passed{0};
  ASSERT_TRUE(barrier.shut());
  const std::jthread caller{[&] {
    for (int call = 0; call < 5; ++call) {
      const Barrier::Pass pass{barrier};
      ++passed;
    }
  }};
  barrier.admit(3);
  while (passed != 3 || !barrier.wanted()) std::this_thread::yield();
  EXPECT_FALSE(Barrier::Pass(barrier, std::try_to_lock));
  EXPECT_EQ(passed, 3);
  barrier.open();
}

TEST(Barrier, AbandoningFailsWaitingCallsAndLaterOnes) {
  Barrier barrier;
  ASSERT_TRUE(barrier.shut());
  auto waiting = std::async(std::launch::async, [&] { const Barrier::Pass pass{barrier}; });
  while (!barrier.wanted()) std::this_thread::yield();
  barrier.abandon();
  barrier.open();
  EXPECT_THROW(waiting.get(), Barrier::Abandoned);
  EXPECT_THROW(Barrier::Pass{barrier}, Barrier::Abandoned);
}

}  // namespace
}  // namespace pagewell
