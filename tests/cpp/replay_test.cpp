#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "replay/pickle_screen.h"
#include "replay/player.h"

namespace pagewell::replay {
namespace {

using namespace std::literals;
using enum Step::Kind;

void finish(Player& player) {
  while (player.advance(1h) < 1) {
  }
}

/// Rounded down, since the few spare pages are the heap's business.
std::uint64_t held_gib(Script script) {
  Player player{std::move(script), 10};
  finish(player);
  player.heap().check();
  return player.heap().stats().highest_held_bytes / 1_GiB;
}

template <class Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), Code::invalid_argument);
    return error.what();
  }
  return "";
}

TEST(Player, CurveStartsAfterThePrologueAndKeepsAOneStepPeak) {
  Script script{{{1_GiB}, {1_KiB}, {2_GiB}}, {{allocate, 0}}, 1, 4_GiB};
  for (int i = 0; i < 5000; ++i) {
    const std::int64_t block = i == 1234 ? 2 : 1;
    script.steps.insert(script.steps.end(), {{allocate, block}, {Step::Kind::free, block}});
  }
  Player player{script, 10};
  finish(player);
  ASSERT_EQ(player.curve().size(), 11U);
  EXPECT_EQ(player.curve().front(), (Sample{0, 1_GiB, 4_GiB, 1_GiB}));
  EXPECT_EQ(player.curve()[3].live, 3_GiB);
  EXPECT_EQ(player.curve()[4].live, 1_GiB + 1_KiB);
  EXPECT_EQ(player.curve().back().step, 10000U);
}

TEST(Player, StopsWhenItsTimeIsUpAndGoesOnFromThere) {
  Player player{{{}, std::vector<Step>(1000, {reserve, 1})}, 1};
  const double done = player.advance(0s);
  EXPECT_GT(done, 0);
  EXPECT_LT(done, 1);
  finish(player);
  EXPECT_EQ(player.curve().back().reserved, 1000_B);
}

TEST(Player, MarksKeepTheStateOfTheirMoment) {
  Player player{{{{1_GiB}}, {{reserve, 7}, {allocate, 0}, {mark}, {Step::Kind::free, 0}}}, 1};
  finish(player);
  EXPECT_EQ(player.marks(), (std::vector<Sample>{{3, 1_GiB, 7_B, 1_GiB}}));
}

TEST(Player, PagesCrossStreamsButStayWithTheirPool) {
  const std::vector<Step> steps{{allocate, 0}, {Step::Kind::free, 0}, {allocate, 1}};
  EXPECT_EQ(held_gib({{{1_GiB, Stream{1}}, {1_GiB, Stream{2}}}, steps}), 1U);
  EXPECT_EQ(held_gib({{{1_GiB, Stream{}, 1}, {1_GiB}}, steps}), 2U);
}

TEST(Player, AReleasedPoolGivesItsPagesUp) {
  const std::vector<Step> steps{
      {allocate, 0}, {Step::Kind::free, 0}, {release_pool, 1}, {release_pool, 1}, {allocate, 1}};
  EXPECT_EQ(held_gib({{{1_GiB, Stream{}, 1}, {1_GiB}}, steps}), 1U);
}

TEST(Player, RefusesSenselessScripts) {
  const std::vector<Script> scripts{
      {{}, {{allocate, 0}}},
      {{{1_B}}, {{allocate, -1}}},
      {{{1_B}}, {{allocate, 0}, {allocate, 0}}},
      {{{1_B}}, {{Step::Kind::free, 0}}},
      {{{Player::max_bytes + 1_B}}, {{allocate, 0}}},
      {{}, {{reserve, -1}}},
      {{}, {}, 1},
  };
  for (const Script& script : scripts) EXPECT_NE(refusal([&] { held_gib(script); }), "");
}

// pickle.dumps({"a": [1, (2, 3.0)], "b": "a"}, 4)
constexpr auto plain =
    "\x80\x04\x95\x22\0\0\0\0\0\0\0}\x94(\x8c\x01"
    "a\x94]\x94(K\x01K\x02G@\x08\0\0\0\0\0\0\x86\x94"
    "e\x8c\x01"
    "b\x94h\x01u."sv;

TEST(PickleScreen, TakesAPickleCutAnywhere) {
  for (std::size_t cut = 0; cut < plain.size(); ++cut) {
    PickleScreen screen;
    EXPECT_FALSE(screen.feed(plain.substr(0, cut)));
    EXPECT_TRUE(screen.feed(plain.substr(cut)));
  }
}

TEST(PickleScreen, SurvivesEveryChangeOfOneByte) {
  std::size_t refused = 0;
  for (std::size_t at = 0; at < plain.size(); ++at) {
    for (int byte = 0; byte < 256; ++byte) {
      std::string pickle{plain};
      pickle[at] = static_cast<char>(byte);
      if (!refusal([&] { PickleScreen{}.feed(pickle); }).empty()) ++refused;
    }
  }
  EXPECT_GT(refused, plain.size() * 128);
}

TEST(PickleScreen, NamesWhatItRefuses) {
  const std::pair<std::string, std::string_view> cases[] = {
      {"cos\nsystem\n", "plain data"},
      {"Nr\xff\xff\xff\x7f", "damaged"},
      {"\x95\x01\0\0\0\0\0\0\0K\x01."s, "damaged"},
      {"}N\x85Ns", "key is a container"},
      {"N" + std::string(40, '\x85'), "nests deeper"},
      {std::string(40, '('), "nests deeper"},
      {std::string(PickleScreen::max_stack + 1, 'N'), "loose values"},
      {"X\xff\xff\xff\xff", "string longer"},
      {"N.N.", "more data"},
  };
  for (const auto& [pickle, reason] : cases) {
    EXPECT_NE(refusal([&] { PickleScreen{}.feed(pickle); }).find(reason), std::string::npos) << reason;
  }
}

}  // namespace
}  // namespace pagewell::replay
