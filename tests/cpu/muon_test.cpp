#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "cpu/truths.h"

namespace stoker::testing {
namespace {

constexpr UpdateSettings kSettings{
    .schedule = 0.5, .gradient_scale = 0.75, .step = 3, .muon_momentum = 0.875, .muon_decay = 0.25};
constexpr MuonRule kMuonRule{.rate = 0.5, .beta2 = 0.75, .iterations = 5};

Value put_settings(Workbench& w) {
  const Value settings = w.blank(1, sizeof(kSettings) / sizeof(float));
  std::memcpy(w.address(settings), &kSettings, sizeof(kSettings));
  return settings;
}

op::Muon muon_of(Workbench& w, const Table& gradient) {
  const int64_t rows = gradient.rows, cols = gradient.cols;
  const op::Muon::Matrix matrix{{w.random(rows, cols), w.put(gradient)},
                                w.zeros(rows, cols),
                                w.zeros(std::max(rows, cols), 1)};
  return {{matrix}, put_settings(w), kMuonRule};
}

// The direction of a first step.
Table true_muon_direction(const Table& gradient) {
  using enum MatmulLayout;
  const bool tall = gradient.rows > gradient.cols, by_row = gradient.rows >= gradient.cols;
  Table x = 0.75 * (0.125 + 0.875 * 0.125) * gradient;
  x = 1 / (1.02 * std::sqrt(dot(x, x)) + 1e-6) * x;
  for (const auto& [a, b, c] : kPolarExpress) {
    const Table gram = true_product(tall ? tn : nt, x, x);
    const Table polynomial = b * gram + c * true_product(nn, gram, gram);
    x = a * x + (tall ? true_product(nn, x, polynomial) : true_product(nn, polynomial, x));
  }
  const Table squares = true_product(by_row ? nt : tn, x, x);
  const Table y = tabulate(x.rows, x.cols, [&](int64_t r, int64_t c) {
    return x(r, c) / std::sqrt(by_row ? squares(r, r) : squares(c, c));
  });
  return std::sqrt(dot(x, x) / dot(y, y)) * y;
}

TEST(Muon, MatchesFloat64WhenTallSquareAndWide) {
  Workbench w;
  for (const auto& [rows, cols] : {std::pair{37, 11}, {13, 13}, {11, 37}, {1, 32}}) {
    const op::Muon op = muon_of(w, w.random_table(rows, cols));
    const op::ParameterSlice slice = op.matrices[0].slice;
    const Table before = w[slice.master], u = true_muon_direction(w[slice.gradient]);
    const double rate = 0.25 * std::sqrt(std::max(1.0, static_cast<double>(rows) / cols));
    const Table change = tabulate(rows, cols, [&](int64_t r, int64_t c) {
      return -rate * (u(r, c) + (u(r, c) * before(r, c) >= 0 ? 0.25 * before(r, c) : 0));
    });
    w.run(op);
    // Five steps multiply the smallest singular values, and their errors, by up to a thousand.
    EXPECT_LT(relative_error(w[slice.master] + -1 * before, change), 1e-4) << rows << " " << cols;
  }
}

TEST(Muon, DegenerateGradientsGiveASmallFiniteUpdate) {
  Workbench w;
  for (const auto& [rows, cols] : {std::pair{48, 16}, {16, 48}}) {
    const Table rank_one =
        true_product(MatmulLayout::nn, w.random_table(rows, 1), w.random_table(1, cols));
    for (const Table& gradient :
         {Table{rows, cols}, rank_one, 1e-30 * w.random_table(rows, cols)}) {
      const op::Muon op = muon_of(w, gradient);
      const Table before = w[op.matrices[0].slice.master];
      w.run(op);
      EXPECT_LT(relative_error(w[op.matrices[0].slice.master], before), 0.2);
    }
  }
}

}  // namespace
}  // namespace stoker::testing
