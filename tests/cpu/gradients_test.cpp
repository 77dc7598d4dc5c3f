// Each op's gradient rule against finite differences: a table's rows go through the op and into
// the loss, and differentiate() derives the rest.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "compile/passes/passes.h"
#include "cpu/truths.h"

namespace stoker::testing {
namespace {

constexpr HeadLayout kHeads{.heads = 4, .kv_heads = 2, .head_size = 4, .length = 9};
constexpr int64_t kRows = 2 * kHeads.length;
constexpr int64_t kWidth = kHeads.packed_width();
constexpr int64_t kVocab = 7;

class Gradients : public ::testing::Test {
 protected:
  Value parameter(int64_t rows, int64_t cols, double deviation = 0.5) {
    return parameters_.emplace_back(w.random(rows, cols, deviation));
  }

  Value input(int64_t cols = kWidth) { return g.embed(tokens, parameter(kVocab, cols, 1)); }

  void check(Value x, float cap = 0, Value head = {}) {
    if (!head) head = parameter(kVocab + 2, x.cols, 0.2);
    g.head_loss(x, head, w.integers(w.random_tokens(kRows, kVocab)), row_loss_, kVocab, cap);
    Graph both = g;
    differentiate(both, 1);
    chunk_loss(both, w.target());
    chunk_loss(g, w.target());
    w.clear_gradients();
    w.run(both);
    for (const Value parameter : parameters_) {
      const Table gradient = w[in_region(Region::gradients, DType::f32, parameter.offset,
                                         parameter.rows, parameter.cols)];
      const double norm = std::sqrt(dot(gradient, gradient));
      ASSERT_GT(norm, 0.01);
      for (const Table& direction : {gradient, w.random_table(parameter.rows, parameter.cols)}) {
        const Table unit = 1 / std::sqrt(dot(direction, direction)) * direction;
        EXPECT_NEAR(slope(parameter, unit), dot(gradient, unit), 1e-3 * norm + 3e-4)
            << "the parameter of (" << parameter.rows << ", " << parameter.cols << ")";
      }
    }
  }

  Workbench w;
  Graph g{DType::f32};
  Value tokens = w.integers(w.random_tokens(kRows, kVocab));

 private:
  // Five points, so that the step can be large beside the rounding of an f32 loss.
  double slope(Value parameter, const Table& direction) {
    constexpr double kStep = 0.02;
    const Table start = w[parameter];
    double total = 0;
    for (const auto& [steps, weight] : {std::pair{-2, 1}, {-1, -8}, {1, 8}, {2, -1}}) {
      w.write(parameter, start + steps * kStep * direction);
      w.run(g);
      const Table losses = w[row_loss_];
      total += weight * std::reduce(losses.values.begin(), losses.values.end());
    }
    w.write(parameter, start);
    return total / (12 * kStep);
  }

  std::vector<Value> parameters_;
  Value row_loss_ = w.blank(kRows, 1);
};

TEST_F(Gradients, EmbedWithPositions) {
  check(g.embed(tokens, parameter(kVocab, kWidth), parameter(kHeads.length, kWidth)));
}

TEST_F(Gradients, CappedHead) { check(input(), 1.5); }

TEST_F(Gradients, TiedHead) {
  const Value table = parameter(kVocab, kWidth);
  check(g.embed(tokens, table), 0, table);
}

TEST_F(Gradients, LayerNorm) {
  check(g.norm(input(), {parameter(1, kWidth), parameter(1, kWidth)}, true, 1e-5F));
}

TEST_F(Gradients, RmsNorm) { check(g.norm(input(), {parameter(1, kWidth)}, false, 1e-5F)); }

TEST_F(Gradients, GainlessNormBesideAResidual) {
  const Value x = input();
  check(g.add(x, g.norm(x, {}, false, 1e-5F)));
}

TEST_F(Gradients, Linear) {
  check(g.linear("linear", input(), {parameter(5, kWidth), parameter(1, 5)}));
}

TEST_F(Gradients, ReluSquared) { check(g.activation(ActivationKind::relu_squared, input())); }
TEST_F(Gradients, Gelu) { check(g.activation(ActivationKind::gelu, input())); }
TEST_F(Gradients, Swiglu) { check(g.activation(ActivationKind::swiglu, input())); }

TEST_F(Gradients, MixesThatShareAnInput) {
  const Value x = input();
  const Value first = g.mix(parameter(1, 1), x, parameter(1, 1), x);
  check(g.mix(parameter(1, 1), g.add(first, input()), parameter(1, 1), x));
}

TEST_F(Gradients, Rotary) {
  const Value qkv = input();
  g.rotate(qkv, w.put(rotation_table(kHeads)), kHeads, false, 0);
  check(qkv);
}

TEST_F(Gradients, RotaryWithQkNorm) {
  const Value qkv = input();
  g.rotate(qkv, w.put(rotation_table(kHeads)), kHeads, true, 1e-5F);
  check(qkv);
}

TEST_F(Gradients, GatedValueEmbedding) {
  const Value gate = g.gate(input(), parameter(kHeads.kv_heads, 5));
  const Value qkv = input();
  g.add_value_embedding(qkv, tokens, parameter(kVocab, kHeads.kv_width()), gate, kHeads);
  check(qkv);
}

TEST_F(Gradients, WindowedAttention) { check(g.attention(input(), kHeads, 3)); }

TEST_F(Gradients, AttentionWithinDocuments) {
  check(g.attention(input(), kHeads, kHeads.length, g.document_starts(tokens, kHeads.length, 0)));
}

}  // namespace
}  // namespace stoker::testing
