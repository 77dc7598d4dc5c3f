// The pieces of model/layers.h, compiled, against their definitions in float64.
#include "model/layers.h"

#include <gtest/gtest.h>

#include "cpu/truths.h"

namespace stoker::testing {
namespace {

constexpr int64_t kLayerRows = 69;
constexpr int64_t kLayerCols = 37;
constexpr double kEpsilon = 1e-3;

class Layers : public ::testing::Test {
 protected:
  double error_of(const Workbench::Formula& formula, const Table& truth, int64_t length = 1) {
    return relative_error(w[w.compute({x}, formula, length)], truth);
  }

  Workbench w;
  Value x = w.random(kLayerRows, 2 * kLayerCols, 4);
};

TEST_F(Layers, Norms) {
  EXPECT_LT(error_of([](const auto& in) { return rms_norm(in[0], kEpsilon); },
                     true_norm(w[x], {}, {}, false, kEpsilon)),
            kRounding);
  EXPECT_LT(error_of([](const auto& in) { return layer_norm(in[0], kEpsilon); },
                     true_norm(w[x], {}, {}, true, kEpsilon)),
            kRounding);
}

TEST_F(Layers, Activations) {
  using enum ActivationKind;
  EXPECT_LT(error_of([](const auto& in) { return square(relu(in[0])); },
                     true_activation(relu_squared, w[x])),
            kRounding);
  EXPECT_LT(
      error_of([](const auto& in) { return stoker::gelu(in[0]); }, true_activation(gelu, w[x])),
      kRounding);
  EXPECT_LT(error_of(
                [](const auto& in) {
                  return silu(slice(in[0], 0, kLayerCols)) * slice(in[0], kLayerCols, kLayerCols);
                },
                true_activation(swiglu, w[x])),
            kRounding);
}

TEST_F(Layers, RotaryWithAndWithoutANorm) {
  constexpr HeadLayout kHeads{.heads = 4, .head_size = 10, .length = 23};
  const ModelConfig config{.head_size = kHeads.head_size, .rotary_base = 100};
  x = w.random(kLayerRows, kHeads.query_width());
  for (const bool normalize : {false, true}) {
    const auto formula = [&](const std::vector<Expr>& in) {
      const Expr turned = rotate(in[0], rotary_angles(*in[0].graph, config));
      return normalize ? rms_norm(turned, kEpsilon, kHeads.head_size) : turned;
    };
    const Table truth = true_rotation(w[x], rotation_table(kHeads), kHeads, normalize, kEpsilon);
    EXPECT_LT(error_of(formula, truth, kHeads.length), kRounding);
  }
}

TEST_F(Layers, EarlierStaysWithinItsSequence) {
  const Table all = w[x];
  const Table truth = tabulate(
      kLayerRows, x.cols, [&](int64_t r, int64_t c) { return all(r % 23 < 2 ? r : r - 2, c); });
  EXPECT_EQ(error_of([](const auto& in) { return earlier(in[0], 2); }, truth, 23), 0);
}

}  // namespace
}  // namespace stoker::testing
