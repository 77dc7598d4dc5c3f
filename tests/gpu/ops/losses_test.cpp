#include <array>
#include <cmath>

#include "core/arithmetic.h"
#include "core/random.h"
#include "gpu/ops/op_case.h"

namespace stoker {
namespace {

struct LossShape {
  int64_t rows, cols, vocab;
  float cap = 0;
  bool fp8 = false;
  float gradient_scale = 1.0F / 4096;
  float spread = 3;
  float center = 0;
};

OpCase cross_entropy_case(const LossShape& shape) {
  OpCase test;
  // Padding holds huge logits, which must count for nothing.
  const Value logits = test.filled(shape.rows, shape.cols, DType::bf16, [=](int64_t i) {
    return i % shape.cols < shape.vocab ? shape.center + shape.spread * Random(i).normal() : 1e4F;
  });
  const Value targets = test.filled(shape.rows, 1, DType::i32, [=](int64_t row) {
    const std::array<int64_t, 3> special{shape.vocab - 1, -1, 0};
    return static_cast<float>(row < 3 ? special.at(row) : Random(row).below(shape.vocab));
  });
  const OpCase::Copies copies{shape.fp8, false, DType::e5m2, shape.gradient_scale};
  test.add(op::CrossEntropy{logits, targets, test.result(shape.rows, 1, DType::f32), shape.vocab,
                            shape.cap, shape.gradient_scale,
                            test.fp8(shape.rows, shape.cols, copies)});
  return test;
}

TEST_F(GpuOps, CrossEntropy) {
  constexpr std::pair<int64_t, int64_t> kVocabularies[] = {
      {8, 3},         {256, 256},     {320, 258},      {8192, 8192},
      {50304, 50257}, {65536, 65536}, {128256, 128255}};
  for (const auto& [cols, vocab] : kVocabularies) {
    for (const float cap : {0.0F, 15.0F}) {
      CHECK_CASE(cross_entropy_case({5, cols, vocab, cap}), "{} {}", vocab, cap);
      CHECK_CASE(cross_entropy_case({3, cols, vocab, cap, true}), "{} {}", vocab, cap);
    }
  }
  for (const float cap : {0.0F, 15.0F}) {
    CHECK_CASE(cross_entropy_case({9, 320, 301, cap, false, 0}), "{}", cap);
    OpCase saturated = cross_entropy_case({9, 320, 301, cap, false, 1, 30});
    if (cap > 0) saturated.noise = 2e-3;  // 1 - tanh^2 cancels, and the GPU's tanh is approximate
    CHECK_CASE(saturated, "{}", cap);
  }
  CHECK_CASE(cross_entropy_case({9, 320, 301, 0, false, 1, 3, -300}), "");
  CHECK_CASE(cross_entropy_case({9, 320, 301, 15, false, 1, 1, -20}), "");
}

Value targets_with_a_gap(OpCase& test, int64_t rows, int64_t vocab) {
  return test.filled(rows, 1, DType::i32, [=](int64_t row) {
    return static_cast<float>(row == 1 ? -1 : (vocab - 1 + 7 * row) % vocab);
  });
}

TEST_F(GpuOps, OddsLoss) {
  const float unit = std::exp(-kOddsShift);
  for (const float cap : {0.0F, 15.0F}) {
    for (const auto& [rows, cols] : {std::pair{1, 8}, {33, 328}, {70, 9'000}}) {
      OpCase test;
      const Value sums =
          test.random(ceil_div(cols, kOddsPerSum), rows, DType::f32, unit / 4, 3 * unit);
      test.add(op::OddsLoss{test.random(rows, cols, DType::bf16, unit), sums,
                            test.random(rows, 1, DType::f32, 3),
                            targets_with_a_gap(test, rows, cols), test.result(rows, 1, DType::f32),
                            test.result(rows, 1, DType::f32), cap, 1.0F / 4096});
      test.check();
    }
  }
}

}  // namespace
}  // namespace stoker
