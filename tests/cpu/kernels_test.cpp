// Each kernel against float64, on sizes that no vector or task divides. A backward kernel's truth
// is the float64 forward op, differentiated numerically.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/vector_math.h"
#include "cpu/truths.h"

namespace stoker::testing {
namespace {

constexpr int64_t kRows = 69;
constexpr int64_t kCols = 37;

#define EXPECT_MATCHES(value, truth) EXPECT_LT(relative_error(w[value], truth), kRounding)
#define EXPECT_GRADIENT(gradient, input, d_out, truth) \
  EXPECT_LT(w.gradient_error(gradient, input, d_out, truth), kRounding)

class Kernels : public ::testing::Test {
 protected:
  Workbench w;
};

TEST_F(Kernels, ExpIsAccurateAndKeepsItsLimits) {
  for (float x = -80; x < 80; x += 0.0371F) {
    ASSERT_NEAR(cpu::fast_exp(x) / std::exp(double{x}), 1, 2e-7 + 1e-7 * std::fabs(x)) << x;
  }
  EXPECT_EQ(cpu::fast_exp(0), 1);
  EXPECT_EQ(cpu::fast_exp(-INFINITY), 0);
  EXPECT_EQ(cpu::fast_tanh(1e30F), 1);
  EXPECT_EQ(cpu::fast_tanh(-1e30F), -1);
  EXPECT_TRUE(std::isnan(cpu::fast_exp(NAN)));
}

TEST_F(Kernels, SortKeepsTheOrderOfEqualRows) {
  const std::vector<int32_t> ids = w.random_tokens(kRows, 7);
  const op::Sort op{w.integers(ids), w.blank(kRows, 1, DType::i32), w.blank(kRows, 1, DType::i32),
                    7};
  w.run(op);
  std::vector<double> order(kRows), keys(ids.begin(), ids.end());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](double r) { return ids[static_cast<size_t>(r)]; });
  std::ranges::sort(keys);
  EXPECT_EQ(w[op.order].values, order);
  EXPECT_EQ(w[op.keys].values, keys);
}

TEST_F(Kernels, MatmulInEveryLayoutAndAcrossTiles) {
  using enum MatmulLayout;
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{1, 1, 1},
                                {1, 1031, 300},
                                {197, 131, 19},
                                {67, 301, 33},
                                {9, 11, 2500}}) {
    for (const MatmulLayout layout : {nt, nn, tn, tt}) {
      op::Matmul op{.layout = layout, .out = w.blank(m, n)};
      op.a = op.transposes_a() ? w.random(k, m) : w.random(m, k);
      op.b = op.transposes_b() ? w.random(n, k) : w.random(k, n);
      const Table truth = true_product(layout, w[op.a], w[op.b]);
      w.run(op);
      EXPECT_MATCHES(op.out, truth) << m << " " << n << " " << k;
      op.accumulate = true;
      w.run(op);
      EXPECT_MATCHES(op.out, 2 * truth) << m << " " << n << " " << k;
    }
  }
}

TEST_F(Kernels, Fp8CopiesAreRoundedScaledAndMultiplied) {
  const Table x = tabulate(2, 3, [](int64_t r, int64_t c) {
    return std::array{0.0, 0.53, -1000.0, 1.0, -3.0, 1e-6}[3 * r + c];
  });
  const Fp8Values fp8{w.blank(2, 3, DType::e4m3), w.blank(3, 2, DType::e4m3),
                      w.put({1, 2, {0.5, 0}})};
  w.run(op::QuantizeGroup{{{w.put(x), fp8}}});
  EXPECT_EQ(w[fp8.plain].values, (std::vector<double>{0, 1, -448, 2, -6, 0}));
  EXPECT_EQ(w[fp8.transposed].values, (std::vector<double>{0, 2, 1, -6, -448, 0}));
  EXPECT_EQ(w[fp8.scale].values, (std::vector<double>{0.5, 1000}));

  const op::Matmul op{MatmulLayout::nn, fp8.plain, fp8.transposed, {}, fp8.scale, fp8.scale};
  op::Matmul product = op;
  product.out = w.blank(2, 2);
  w.run(product);
  EXPECT_MATCHES(product.out, 0.25 * true_product(op.layout, w[op.a], w[op.b]));
}

TEST_F(Kernels, TheLargestMagnitudeOfAnFp8CastKeepsANan) {
  for (int64_t at = 0; at < 6; ++at) {
    const Table x = tabulate(2, 3, [&](int64_t r, int64_t c) { return 3 * r + c == at ? NAN : 1; });
    const Fp8Values fp8{w.blank(2, 3, DType::e4m3), {}, w.put({1, 2, {0.5, 0}})};
    w.run(op::QuantizeGroup{{{w.put(x), fp8}}});
    EXPECT_TRUE(std::isnan(w[fp8.scale].values[1])) << at;
  }
}

TEST_F(Kernels, CrossEntropyIgnoresPaddingAndNegativeTargets) {
  for (const float cap : {0.0F, 3.0F}) {
    std::vector<int32_t> targets = w.random_tokens(kRows, kCols);
    targets[3] = -1;
    op::CrossEntropy op{w.random(kRows, 64, 5), w.integers(targets), w.blank(kRows, 1), kCols, cap};
    Table logits = w[op.logits];
    const auto truth = [&] { return true_losses(logits, targets, kCols, cap); };
    w.run(op);
    EXPECT_MATCHES(op.row_loss, truth());
    EXPECT_EQ(w[op.logits].values, logits.values);
    op.gradient_scale = 0.25;
    w.run(op);
    const Value scale = w.put(tabulate(kRows, 1, [](int64_t, int64_t) { return 0.25; }));
    EXPECT_GRADIENT(op.logits, logits, scale, truth);
  }
}

TEST_F(Kernels, CrossEntropyPassesOnNan) {
  for (const float cap : {0.0F, 3.0F}) {
    Table logits = w.random_table(1, 100);
    logits(0, 50) = NAN;
    const op::CrossEntropy op{w.put(logits), w.integers({0}), w.zeros(1, 1), 100, cap};
    w.run(op);
    EXPECT_TRUE(std::isnan(w[op.row_loss](0, 0)));
  }
}

TEST_F(Kernels, SumsAddToTheirTotals) {
  const Value x = w.random(1201, kCols), columns = w.random(1, kCols), total = w.put({1, 1, {5}});
  const Table ones = tabulate(1, x.rows, [](int64_t, int64_t) { return 1; });
  const Table sums = true_product(MatmulLayout::nn, ones, w[x]), before = w[columns];
  w.run(op::Rows{{.rows = x.rows,
                  .cols = kCols,
                  .sources = {{x}},
                  .steps = {{.op = ir::Op::input, .map = {kCols, 1}, .by_row = true}},
                  .sinks = {{.kind = Sink::Kind::total, .to = columns}}}});
  EXPECT_MATCHES(columns, before + sums);
  w.run(op::Sum{x, total});
  EXPECT_NEAR(w[total](0, 0), 5 + std::reduce(sums.values.begin(), sums.values.end()), 1e-4);
  w.run(op::Zero{total});
  w.run(op::Sum{x, total, true});
  EXPECT_NEAR(w[total](0, 0) / dot(w[x], w[x]), 1, 1e-7);
}

}  // namespace
}  // namespace stoker::testing
