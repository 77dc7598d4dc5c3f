#include <array>
#include <bit>
#include <cmath>

#include "core/random.h"
#include "gpu/ops/op_case.h"

namespace stoker {
namespace {

struct MuonShape {
  int64_t count, rows, cols;
  int32_t iterations = 5;
  bool with_weights = false;  // otherwise they start at zero, and end as the update itself
  OpCase::Fill gradient;      // by default random
  bool balanced = false;      // with balanced rows and a fixed norm
};

Value settings_value(OpCase& test, const UpdateSettings& settings) {
  const auto fields = std::bit_cast<std::array<float, sizeof(settings) / sizeof(float)>>(settings);
  return test.filled(1, std::ssize(fields), DType::f32, [=](int64_t i) { return fields.at(i); });
}

OpCase muon_case(const MuonShape& shape) {
  OpCase test;
  const auto& [count, rows, cols, iterations, with_weights, gradient, balanced] = shape;
  op::Muon muon{{},
                settings_value(test, {0.5F, 0.7F, 3, 0.9F, 0.6F}),
                {1, 0.95F, iterations, balanced ? 1.01F : 1.02F, balanced, balanced}};
  for (int64_t index = 0; index < count; ++index) {
    const float spread = with_weights ? 1 / std::sqrt(static_cast<float>(rows * cols)) : 0;
    const Value master = test.random(rows, cols, DType::f32, spread);
    const Value slope = gradient
                            ? test.filled(rows, cols, DType::f32, gradient)
                            : test.random(rows, cols, DType::f32, static_cast<float>(1 + index));
    const float variance = 1.0F / static_cast<float>(std::max(rows, cols));
    const Value weights = test.result(rows, cols);
    muon.matrices.push_back(
        {{master, slope, weights},
         test.random(rows, cols, DType::f32, gradient ? 0 : 0.5F),
         test.random(1, std::max(rows, cols), DType::f32, variance / 5, variance)});
  }
  test.add(muon);
  return test;
}

void check_muon(const MuonShape& shape, double noise) {
  OpCase test = muon_case(shape);
  test.noise = noise;
  CHECK_CASE(test, "{} x {}, {} iterations", shape.rows, shape.cols, shape.iterations);
}

// Each iteration rounds three products to bf16 and multiplies the errors by up to 22. Small
// matrices do not average those out, so only large ones are compared after all five.
TEST_F(GpuOps, Muon) {
  constexpr std::pair<int64_t, int64_t> kMatrices[] = {{4, 32},   {1, 32}, {12, 8}, {264, 72},
                                                       {40, 328}, {6, 12}, {17, 12}};
  for (const auto& [rows, cols] : kMatrices) {
    for (const bool balanced : {false, true}) {
      check_muon({3, rows, cols, 0, true, {}, balanced}, 0.03);
      check_muon({3, rows, cols, 1, false, {}, balanced}, 0.1);
      if (rows * cols > 10000) check_muon({3, rows, cols, 5, false, {}, balanced}, 0.2);
    }
  }
  check_muon({op::Muon::kMostMatrices, 16, 16, 0, true}, 0.03);
}

TEST_F(GpuOps, MuonStaysFiniteOnDegenerateGradients) {
  const OpCase::Fill gradients[] = {
      [](int64_t) { return 0.0F; },
      [](int64_t i) { return 1e-30F * Random(i).normal(); },
      [](int64_t i) { return Random(i / 64).normal() * Random(1000 + i % 64).normal(); },
  };
  for (const OpCase::Fill& gradient : gradients) {
    for (const bool balanced : {false, true})
      check_muon({1, 48, 64, 5, true, gradient, balanced}, 100);
  }
}

}  // namespace
}  // namespace stoker
