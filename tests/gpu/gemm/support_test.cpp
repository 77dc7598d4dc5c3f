// The host's side of the Hopper matmuls. None of this needs a GPU.
#include <gtest/gtest.h>

#include <set>

#include "core/error.h"
#include "core/random.h"
#include "kernels/sm90/gemm/recipe.h"

namespace stoker::kernels {
namespace {

Tensor present(DType type, int64_t rows, int64_t cols) {
  static char anywhere;
  return {&anywhere, type, rows, cols};
}

Gemm forward(int64_t m, int64_t n, int64_t k, DType type = DType::bf16) {
  return {.a = present(type, m, k), .b = present(type, n, k), .out = present(DType::bf16, m, n)};
}

Gemm with_norm(Gemm gemm) {
  gemm.residual = gemm.out;
  gemm.norm.rstd = present(DType::f32, gemm.out.rows, 1);
  return gemm;
}

TEST(HopperSupport, RowsMustBeWholeUnitsOfSixteenBytes) {
  EXPECT_TRUE(hopper_gemm_supports(forward(1, 8, 8)));
  EXPECT_FALSE(hopper_gemm_supports(forward(128, 12, 8)));
  EXPECT_FALSE(hopper_gemm_supports(forward(128, 8, 12)));
  EXPECT_TRUE(hopper_gemm_supports(forward(1, 16, 16, DType::e4m3)));
  EXPECT_FALSE(hopper_gemm_supports(forward(128, 16, 24, DType::e4m3)));
}

TEST(HopperSupport, LongFp8SumsAreRefused) {
  EXPECT_TRUE(hopper_gemm_supports(forward(128, 128, 8192, DType::e4m3)));
  EXPECT_FALSE(hopper_gemm_supports(forward(128, 128, 8208, DType::e4m3)));
}

TEST(HopperSupport, TinyTermsAreRefusedInFp8Only) {
  for (const DType type : {DType::bf16, DType::e4m3}) {
    Gemm gemm = forward(128, 128, 128, type);
    gemm.has_tiny_terms = true;
    EXPECT_EQ(hopper_gemm_supports(gemm), type == DType::bf16);
  }
}

TEST(HopperSupport, NormsNeedTheirRowsAndSumsToFit) {
  EXPECT_TRUE(hopper_gemm_supports(with_norm(forward(262'144, 1024, 512))));
  EXPECT_FALSE(hopper_gemm_supports(with_norm(forward(128, 1032, 512))));
  EXPECT_FALSE(hopper_gemm_supports(with_norm(forward(4'000'000, 512, 512))));
}

TEST(HopperSupport, AnUnlistedCombinationIsAnErrorAndNotASkippedStage) {
  Gemm gemm = forward(128, 128, 128);
  gemm.activation = ActivationKind::gelu;
  gemm.residual = gemm.out;
  EXPECT_FALSE(hopper_gemm_supports(gemm));
  EXPECT_THROW(hopper_gemm(gemm, nullptr), RunError);
}

TEST(HopperSupport, ColumnSumsAreNotDeterministic) {
  Gemm gemm = forward(128, 128, 128);
  gemm.layout = MatmulLayout::nn;
  gemm.activation = ActivationKind::gelu;
  gemm.saved = gemm.out;
  gemm.column_sums = present(DType::f32, 1, 128);
  EXPECT_TRUE(hopper_gemm_supports(gemm));
  gemm.deterministic = true;
  EXPECT_FALSE(hopper_gemm_supports(gemm));
}

TEST(TileOrder, DivisorIsExact) {
  Random random(1);
  for (int trial = 0; trial < 20'000; ++trial) {
    const int64_t value = 1 + random.below(int64_t{1} << (trial % 31));
    const int64_t x =
        trial % 2 ? INT32_MAX / value * value - trial / 2 % 2 : random.below(INT32_MAX);
    ASSERT_EQ(sm90::Divisor(value).quotient(x), x / value) << x << " / " << value;
  }
}

TEST(TileOrder, VisitsEveryTileOnce) {
  Random random(2);
  for (int trial = 0; trial < 50; ++trial) {
    const ProductShape shape{1 + random.below(2000), 1 + random.below(9000),
                             1 + random.below(5000)};
    const sm90::TileOrder order(shape, DType::bf16, 128, 128);
    const int64_t down = 2 * ceil_div(shape.m, 256), across = ceil_div(shape.n, 128);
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
    const auto order =
        sm90::TileOrder::side_by_side({5000, int64_t{across} * 256 - 16, 16}, 128, 128);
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
  for (uint32_t across = 1; across <= sm90::kMostNormTiles; ++across) {
    for (const int64_t k : {16, 2048, 1 << 20}) {
      const sm90::TileOrder order({5000, int64_t{across} * sm90::kNormTile, k}, DType::bf16,
                                  sm90::kNormTile, sm90::kNormTile);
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
