#include "base/units.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace pagewell {
namespace {

TEST(Units, SizesPrintInTheLargestUnitThatFits) {
  EXPECT_EQ(concat(0_B), "0 B");
  EXPECT_EQ(concat(1023_B), "1023 B");
  EXPECT_EQ(concat(1_KiB), "1.00 KiB");
  EXPECT_EQ(concat(1536_MiB), "1.50 GiB");
  EXPECT_EQ(concat(16384_GiB), "16.00 TiB");
  EXPECT_EQ(concat(Bytes{~std::uint64_t{0}}), "16.00 EiB");
}

TEST(Units, PrintingLeavesTheStreamsFormatAlone) {
  EXPECT_EQ(concat(Address{0x7f00a000}, ' ', 255, ' ', 3_MiB, ' ', 0.125), "0x7f00a000 255 3.00 MiB 0.125");
}

TEST(Units, RoundingAndExcess) {
  EXPECT_EQ(round_up(0_B, 512_B), 0_B);
  EXPECT_EQ(round_up(512_B, 512_B), 512_B);
  EXPECT_EQ(round_up(513_B, 512_B), 1_KiB);
  EXPECT_EQ(excess(3_B, 1_B), 2_B);
  EXPECT_EQ(excess(1_B, 3_B), 0_B);
}

TEST(Units, ARangeExcludesItsEnd) {
  const Range range{Address{16}, 16_B};
  EXPECT_TRUE(range.contains(Address{16}));
  EXPECT_FALSE(range.contains(Address{15}));
  EXPECT_FALSE(range.contains(range.end()));
}

}  // namespace
}  // namespace pagewell
