#include "engine/ideas.h"

#include <algorithm>

#include "backend/cpu/cpu_device.h"
#include "engine/card_like.h"
#include "engine/evaluator.h"
#include "engine/narrow_keys.h"
#include "engine/truth.h"
#include "infer/cached_decoder.h"

namespace stoker::testing {
namespace {

constexpr int64_t kLength = 8, kWidth = 64, kHeadSize = 16, kVocab = 41;

PlanRequest request_with(ModelDefinition idea) {
  PlanRequest request = request_for("autoresearch",
                                    {"model.layers=4", "model.width=64", "model.heads=4",
                                     "model.kv_heads=4", "model.head_size=16", "model.hidden=48",
                                     "model.vocab=41", "model.context=8", "model.window=3"},
                                    2);
  request.model.definition = idea;
  return request;
}

class Idea : public ::testing::TestWithParam<std::pair<const char*, ModelDefinition>> {
 protected:
  std::unique_ptr<Device> cpu = open_cpu_device(1);
  const Target& own = cpu->select_kernels({});
  PlanRequest request = request_with(GetParam().second);
};

TEST_P(Idea, MatchesFloat64AndItsDifferences) { expect_true_step(*cpu, request, 1e-5); }

TEST_P(Idea, RoundsToFp8AsItsIrSays) {
  expect_true_fp8_step(*cpu, request, CardLike(own, DType::f32));
}

TEST_P(Idea, SamplesWithTheLossesOfAWholeSequence) {
  Engine engine(*cpu, plan_run(request, own));
  randomize(engine);
  const std::vector<int32_t> rows = random_rows(request);
  const std::span tokens(rows.data(), kLength), targets(rows.data() + 1, kLength);
  const std::vector<float> losses = engine.row_losses(tokens, targets);

  CachedDecoder decoder(request.model,
                        [&](const Parameter& one) { return engine.read(one.in(Region::master)); });
  decoder.restart(kLength);
  size_t fed = 0;
  for (const size_t piece : {1, 1, 3, 1, 2}) {
    const std::span<const float> logits = decoder.feed(tokens.subspan(fed, piece));
    fed += piece;
    double total = 0;
    for (const float logit : logits) total += std::exp(double{logit});
    EXPECT_NEAR(std::log(total) - logits[targets[fed - 1]], losses[fed - 1], 2e-5) << fed;
  }
}

INSTANTIATE_TEST_SUITE_P(
    Ideas, Idea,
    ::testing::Values(std::pair{"ShiftedActivation", &define<ShiftedActivation>},
                      std::pair{"HeadGate", &define<HeadGate>}, std::pair{"UNet", &define<UNet>},
                      std::pair{"HashedBigrams", &define<HashedBigrams>},
                      std::pair{"NarrowKeys", &define<NarrowKeys<8>>}),
    [](const auto& info) { return info.param.first; });

// The rest hold the piece that each idea overrides to its formula.
class IdeasFormula : public ::testing::Test {
 protected:
  Evaluator::Matrix value(Expr x) const {
    ir::Graph graph = *x.graph;
    graph.roots = {x.id};
    Random random(1);
    std::vector<double> parameters(1 << 17);
    for (double& parameter : parameters) parameter = 0.5 * random.normal();
    const Evaluator evaluator(graph, {kLength, {tokens}, parameters});
    return {std::ssize(evaluator.result()) / x.cols(), x.cols(), evaluator.result()};
  }

  static Expr stream(ModelBuilder& model, const std::string& name) {
    return model.embedding(name, model.tokens, kVocab, kWidth, {});
  }

  void expect_each(Expr x, const std::function<double(int64_t, int64_t)>& formula) const {
    const Evaluator::Matrix found = value(x);
    ASSERT_EQ(std::pair(found.rows, found.cols), std::pair(std::ssize(tokens), kWidth));
    for (int64_t r = 0; r < found.rows; ++r) {
      for (int64_t c = 0; c < kWidth; ++c) ASSERT_NEAR(found(r, c), formula(r, c), 1e-12);
    }
  }

  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

  // Of one head, from 32 channels of n.
  static double gate(const Evaluator::Matrix& n, int64_t row, int64_t first,
                     const Evaluator::Matrix& weight, int64_t head) {
    double logit = 0;
    for (int64_t c = 0; c < 32; ++c) logit += n(row, first + c) * weight(head, c);
    return sigmoid(logit);
  }

  const ModelConfig config = request_with(nullptr).model;
  const std::vector<int32_t> tokens{3, 40, 0, 7, 7, 19, 3, 40, 12, 1, 33, 2, 0, 0, 28, 5};
};

TEST_F(IdeasFormula, ShiftedActivation) {
  ShiftedActivation model(config);
  const auto h = value(stream(model, "h"));
  expect_each(model.activation(stream(model, "h")), [&](int64_t r, int64_t c) {
    return std::pow((h(r, c) - 0.5) * (h(r, c) > 0.5 ? 1 : 0.1), 2);
  });
}

TEST_F(IdeasFormula, HeadGate) {
  HeadGate model(config);
  model.enter_layer(0);
  const Expr x = stream(model, "n"), q = stream(model, "q"), k = stream(model, "k");
  const Expr v = stream(model, "v"), gated = model.attend(x, q, k, v);
  const auto n = value(x), plain = value(model.Decoder::attend(x, q, k, v));
  const auto weight = value(model.matrix("head_gate", config.heads, 32, {}));
  expect_each(gated, [&](int64_t r, int64_t c) {
    const int64_t head = c / kHeadSize;
    double squares = 0;
    for (int64_t i = 0; i < kHeadSize; ++i) squares += std::pow(plain(r, head * kHeadSize + i), 2);
    return plain(r, c) / std::sqrt(squares / kHeadSize + config.norm_epsilon) * 2 *
           gate(n, r, 0, weight, head);
  });
}

TEST_F(IdeasFormula, UNet) {
  struct WithPlainBlocks : UNet {
    using UNet::UNet;
    Expr block(int64_t index, Expr x, Expr /*x0*/) override { return sin(x) + index; }
  } model(config);
  const Expr result = model.trunk(stream(model, "x"));
  const auto x = value(stream(model, "x")), skip = value(model.vector("skip", 2, {}));
  expect_each(result, [&](int64_t r, int64_t c) {
    const double first = std::sin(x(r, c)), second = std::sin(first) + 1;
    const double third = std::sin(second + sigmoid(skip(0, 1)) * second) + 2;
    return std::sin(third + sigmoid(skip(0, 0)) * first) + 3;
  });
}

TEST_F(IdeasFormula, HashedBigrams) {
  HashedBigrams model(config);
  const Expr x = stream(model, "n"), v = stream(model, "v");
  model.enter_layer(2);
  EXPECT_EQ(model.values(x, v).id, v.id);
  model.enter_layer(3);
  const Expr result = model.values(x, v);
  const auto n = value(x), plain = value(model.Decoder::values(x, v));
  const auto pairs = value(model.matrix("pairs", 16 * kVocab, kWidth, {}));
  const auto weight = value(model.matrix("pair_gate", config.heads, 32, {}));
  expect_each(result, [&](int64_t r, int64_t c) {
    const int64_t before = tokens[r % kLength == 0 ? r : r - 1];
    const int64_t row = ((before * 2654435767) ^ (tokens[r] * int64_t{40499})) % (16 * kVocab);
    return plain(r, c) + gate(n, r, 32, weight, c / kHeadSize) * pairs(row, c);
  });
}

}  // namespace
}  // namespace stoker::testing
