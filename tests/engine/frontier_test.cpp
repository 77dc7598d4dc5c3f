#include "engine/frontier.h"

#include "backend/cpu/cpu_device.h"
#include "engine/truth.h"
#include "infer/cached_decoder.h"

namespace stoker::testing {
namespace {

class Frontier : public ::testing::Test {
 protected:
  RunPlan planned(const PlanRequest& request) { return plan_run(request, cpu->select_kernels({})); }

  std::unique_ptr<Device> cpu = open_cpu_device(1);
};

// tables_test.cpp checks the tables' gradients.
TEST_F(Frontier, GivesTheEvaluatorsLossesAndTrueGradients) {
  PlanRequest request = small_frontier({"model.ngram_rows=0"});
  request.step_sequences = 2;
  expect_true_step(*cpu, request, 1e-4);
}

// Each position's odds for all ids add up to one only if they do not depend on which id comes.
TEST_F(Frontier, NoLaterTokenReachesALoss) {
  const PlanRequest request = small_frontier();
  Engine engine(*cpu, planned(request));
  randomize(engine, 4);
  const std::vector<int32_t> first = random_rows(request);
  const auto losses = [&](const std::vector<int32_t>& row) {
    return engine.row_losses(std::span(row).first(request.length),
                             std::span(row).subspan(1, request.length));
  };
  const std::vector<float> before = losses(first);
  Random random(1);
  for (int64_t position = 0; position < request.length; ++position) {
    double odds = 0;
    for (int32_t next = 0; next < request.model.vocab; ++next) {
      std::vector<int32_t> row = first;
      row[position + 1] = next;
      for (int32_t& later : std::span(row).subspan(position + 2)) {
        later = static_cast<int32_t>(random.below(request.model.vocab));
      }
      const std::vector<float> after = losses(row);
      ASSERT_TRUE(std::equal(after.begin(), after.begin() + position, before.begin())) << position;
      EXPECT_EQ(after[position] == before[position], next == first[position + 1]) << position;
      odds += std::exp(-after[position]);
    }
    EXPECT_NEAR(odds, 1, 1e-5) << position;
  }
}

TEST_F(Frontier, EachPartChangesTheLossAndWithoutThemItIsTheDecoder) {
  const auto loss = [&](const Arguments& changes) {
    const PlanRequest request = small_frontier(changes);
    Engine engine(*cpu, planned(request));
    randomize(engine);
    return engine.compute_gradients(random_rows(request)).loss;
  };
  Arguments off = {"model.input_ngrams=0",    "model.value_ngrams=0",
                   "model.ngram_rows=0",      "model.match=0",
                   "model.near_match=0",      "model.match_pointer=false",
                   "model.key_shift=false",   "model.head_norm=false",
                   "model.head_gate=false",   "model.mlp_output_norm=false",
                   "model.activation_shift=0"};
  const double with_all = loss({});
  for (const std::string& part : off) EXPECT_NE(loss({part}), with_all) << part;
  const double with_none = loss(off);
  off.emplace_back("model.family=decoder");
  EXPECT_EQ(loss(off), with_none);
}

TEST_F(Frontier, SamplingInPiecesGivesTheLossesOfAWholeSequence) {
  for (PlanRequest request : {small_frontier(), small_request("nanochat", 40)}) {
    request.model.window = 7;
    Engine engine(*cpu, planned(request));
    randomize(engine, 4);
    CachedDecoder decoder(request.model, [&](const Parameter& parameter) {
      return engine.read(parameter.in(Region::master));
    });
    const std::vector<int32_t> rows = random_rows(request);
    std::span<const int32_t> left = rows;
    for (const auto& pieces : {std::vector<size_t>{17, 1, 1, 20, 1}, {1, 1, 5, 1}}) {
      const std::span<const int32_t> tokens = left.first(40);
      left = left.subspan(40);
      const std::vector<float> losses = engine.row_losses(tokens, tokens);
      decoder.restart(40);
      size_t fed = 0;
      for (const size_t piece : pieces) {
        const std::span<const float> logits = decoder.feed(tokens.subspan(fed, piece));
        fed += piece;
        double odds = 0;
        for (const float logit : logits) odds += std::exp(double{logit});
        EXPECT_NEAR(std::log(odds) - logits[tokens[fed - 1]], losses[fed - 1], 1e-4) << fed;
      }
    }
  }
}

TEST_F(Frontier, AnEarlyStageTakesTheStepOfASmallerRun) {
  PlanRequest growing =
      small_frontier({"model.window=12", "model.full_last_layer=false", "model.window_pattern=S"});
  PlanRequest smaller = growing;
  growing.batch_doublings = 1;
  growing.window_doublings = 2;
  Engine engine(*cpu, planned(growing));
  randomize(engine);
  smaller.step_sequences = 2;
  for (const size_t stage : {0, 1}) {
    smaller.model.window = stage == 0 ? 3 : 6;
    Engine truth(*cpu, planned(smaller));
    randomize(truth);
    engine.enter_stage(stage);
    engine.poison_arena();
    const GradientSummary ours = engine.compute_gradients(random_rows(smaller));
    const GradientSummary theirs = truth.compute_gradients(random_rows(smaller));
    EXPECT_EQ(ours.loss, theirs.loss);
    EXPECT_EQ(ours.grad_norm, theirs.grad_norm);
  }
}

}  // namespace
}  // namespace stoker::testing
