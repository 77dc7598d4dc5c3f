// Ops, and forms of ops, that only the fusion passes make.
#include <cmath>

#include "core/arithmetic.h"
#include "gpu/ops/op_case.h"

namespace stoker {
namespace {

TEST_F(GpuOps, ColumnSumsOfTheFirstColumns) {
  OpCase test;
  test.add(op::ColumnSum{test.random(1001, 792), test.random(1, 264, DType::f32)});
  test.check();
}

TEST_F(GpuOps, TableNormGradient) {
  for (const auto& [rows, cols] : {std::pair{1, 8}, {37, 512}, {21, 648}}) {
    OpCase test;
    test.add(op::TableNormBackward{test.random(rows, cols, DType::f32), test.random(rows, cols),
                                   test.random(rows, cols, DType::f32), 0.01F});
    test.check();
  }
}

Value targets_with_a_gap(OpCase& test, int64_t rows, int64_t vocab) {
  return test.filled(rows, 1, DType::i32, [=](int64_t row) {
    return static_cast<float>(row == 1 ? -1 : (vocab - 1 + 7 * row) % vocab);
  });
}

TEST_F(GpuOps, TargetScores) {
  for (const float cap : {0.0F, 15.0F}) {
    for (const auto& [rows, cols] : {std::pair{1, 8}, {37, 512}, {21, 648}}) {
      OpCase test;
      if (cap > 0) test.noise = 2e-3;  // the GPU's tanh is within 2^-11 of up to 4 times the rms
      test.add(op::TargetScores{test.random(rows, cols), test.random(50, cols, DType::bf16, 0.2F),
                                targets_with_a_gap(test, rows, 50),
                                test.result(rows, 1, DType::f32), cap});
      test.check();
    }
  }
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

TEST_F(GpuOps, ScaleRows) {
  OpCase test;
  const Value x = test.random(37, 648), scales = test.random(37, 1, DType::f32);
  test.add(op::ScaleRows{x, scales, test.result(37, 648)});
  test.check();
}

TEST_F(GpuOps, QuantizeGroupOfUnlikeMembers) {
  OpCase test;
  op::QuantizeGroup group;
  for (int64_t i = 0; i < int64_t{op::QuantizeGroup::kMostMembers}; ++i) {
    const int64_t rows = 16 + i % 4 * 64, cols = 48 + i % 5 * 112;
    group.members.push_back(
        {test.random(rows, cols), test.fp8(rows, cols, {i % 3 != 2, i % 3 != 0})});
  }
  test.add(group);
  test.check();
}

}  // namespace
}  // namespace stoker
