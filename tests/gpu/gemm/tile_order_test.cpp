// The order of the Hopper matmuls' tiles. None of this needs a GPU.
#include <gtest/gtest.h>

#include <set>

#include "core/random.h"
#include "kernels/sm90/gemm/tiles.h"

namespace stoker::kernels {
namespace {

TEST(TileOrder, DivisorIsExact) {
  Random random(1);
  for (int trial = 0; trial < 20'000; ++trial) {
    const int64_t value = 1 + random.below(int64_t{1} << (trial % 31));
    const int64_t x =
        trial % 2 ? INT32_MAX / value * value - trial / 2 % 2 : random.below(INT32_MAX);
    ASSERT_EQ(Divisor(value).quotient(x), x / value) << x << " / " << value;
  }
}

TEST(TileOrder, VisitsEveryTileOnce) {
  Random random(2);
  for (int trial = 0; trial < 50; ++trial) {
    const int64_t rows = 1 + random.below(2000), cols = 1 + random.below(9000);
    const sm90::TileOrder order(rows, cols, 2 + 2 * random.below(5000), 128, 128);
    const int64_t down = 2 * ceil_div(rows, 256), across = ceil_div(cols, 128);
    std::set<int64_t> seen;
    for (uint32_t block = 0; block < 2 * order.pairs(); ++block) {
      const auto [m, n] = order.tile(block / 2, block % 2);
      ASSERT_TRUE(m < down && n < across && seen.insert(m * across + n).second);
    }
    EXPECT_EQ(std::ssize(seen), down * across);
  }
}

TEST(TileOrder, SideBySideVisitsEveryTileOnceAndKeepsABlocksColumn) {
  for (const uint32_t across : {1U, 3U, 8U}) {
    const auto order = sm90::TileOrder::side_by_side(5000, int64_t{across} * 256 - 16, 128, 128);
    const uint32_t blocks = 66 / across * across * 2;
    std::set<int64_t> seen;
    for (uint32_t job = 0; job < 2 * order.pairs(); ++job) {
      const auto [m, n] = order.tile_beside(job / 2, job % 2);
      ASSERT_EQ(n, order.tile_beside(job % blocks / 2, job % 2).n);
      ASSERT_TRUE(m < 40 && n < int64_t{2} * across && seen.insert(m * 2 * across + n).second);
    }
    EXPECT_EQ(seen.size(), 40 * 2 * across);
  }
}

// A norm's tiles wait for the rest of their row, so no band may cut one.
TEST(TileOrder, KeepsEachRowOfANormTogether) {
  for (uint32_t across = 1; across <= 8; ++across) {
    for (const int64_t k : {16, 2048, 1 << 20}) {
      const sm90::TileOrder order(5000, int64_t{across} * 128, 2 * k, 128, 128);
      for (uint32_t pair = 0; pair < order.pairs(); ++pair) {
        const auto [m, n] = order.tile(pair, 1);
        ASSERT_EQ(m, pair / across * 2 + 1);
        ASSERT_EQ(n, pair % across);
      }
    }
  }
}

}  // namespace
}  // namespace stoker::kernels
