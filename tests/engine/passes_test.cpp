#include <algorithm>

#include "backend/cpu/cpu_device.h"
#include "compile/cost.h"
#include "engine/card_like.h"
#include "engine/truth.h"

namespace stoker::testing {
namespace {

template <typename Kind>
int64_t count_of(const Step& step) {
  return std::ranges::count_if(step.plan.pass.graph.nodes, [](const Node& node) {
    return std::holds_alternative<Kind>(node.op);
  });
}

class Passes : public ::testing::TestWithParam<std::string> {
 protected:
  Step run() { return run_step(*cpu, request); }

  std::unique_ptr<Device> cpu = open_cpu_device(1);
  const CardLike card{cpu->select_kernels({}), DType::f32};
  PlanRequest request = small_request(GetParam());
};

// Small enough for the evaluator.
PlanRequest tiny_request(const std::string& name) {
  PlanRequest request = small_request(name, 8);
  request.model.width = 32;
  request.model.hidden = 48;
  request.model.head_size = 16;
  request.model.window = 3;
  request.step_sequences = 2;
  return request;
}

TEST_P(Passes, TheStepMatchesFloat64AndItsDifferences) {
  expect_true_step(*cpu, tiny_request(GetParam()), 1e-5);
}

TEST_P(Passes, FusedEqualsUnfused) {
  const Step fused = run();
  request.fuse = false;
  const Step unfused = run();
  expect_same_step(fused, unfused, 1e-6, 1e-5);
  EXPECT_LT(2 * count_of<op::Rows>(fused), count_of<op::Rows>(unfused));
  for (Node node : unfused.plan.pass.graph.nodes) {
    EXPECT_EQ(bodies_of(node.op).size(), std::holds_alternative<op::Rows>(node.op) ? 1 : 0);
  }
}

TEST_P(Passes, LossFromOddsEqualsCrossEntropy) {
  const Step fused = run_step(*cpu, request, card);
  request.fuse = false;
  expect_same_step(fused, run(), 1e-6, 1e-5);
  EXPECT_EQ(count_of<op::CrossEntropy>(fused), 0);
  EXPECT_EQ(count_of<op::OddsLoss>(fused), 2);
}

TEST_P(Passes, Bf16IsNearFullPrecision) {
  const Step exact = run();
  const CardLike rounding(card, DType::bf16);
  for (const bool fuse : {true, false}) {
    request.fuse = fuse;
    expect_same_step(run_step(*cpu, request, rounding), exact, 2e-3, 0.03);
  }
}

TEST_P(Passes, TheHeadsInputGradientKeepsItsTinyTermsInFp8) {
  request.fp8 = request.fp8_head = true;
  const RunPlan plan = plan_run(request, cpu->select_kernels(request.kernels()));
  const std::vector<Node>& nodes = plan.pass.graph.nodes;
  const auto node = std::ranges::find(nodes, "head.d_input", &Node::label);
  ASSERT_NE(node, nodes.end());
  const auto& matmul = std::get<op::Matmul>(node->op);
  EXPECT_TRUE(is_fp8(matmul.a.dtype) && matmul.has_tiny_terms);
}

TEST_P(Passes, RecomputationChangesMemoryAndNotResults) {
  request.model.layers = 6;
  const Step kept = run();
  request.recompute = Recompute::activations;
  const Step activations = run();
  request.recompute = Recompute::layers;
  const Step layers = run();
  expect_same_step(activations, kept, 1e-6, 1e-5);
  expect_same_step(layers, kept, 1e-6, 1e-5);
  EXPECT_LT(layers.plan.pass.memory.arena_bytes, activations.plan.pass.memory.arena_bytes);
  EXPECT_LE(activations.plan.pass.memory.arena_bytes, kept.plan.pass.memory.arena_bytes);
  EXPECT_GT(layers.plan.flops.hardware, kept.plan.flops.hardware);
  EXPECT_EQ(layers.plan.flops.model, kept.plan.flops.model);
}

TEST_P(Passes, MicroBatchDoesNotChangeTheStep) {
  const Step whole = run();
  request.micro_batch = 1;
  expect_same_step(run(), whole, 1e-5, 1e-5);
}

TEST_P(Passes, ChunksOfTheLossMeetExactly) {
  request = small_request(GetParam(), 601);
  request.model.layers = 1;
  request.model.vocab = 8000;
  request.step_sequences = 2;
  const Step chunked = run();
  EXPECT_GT(count_of<op::CrossEntropy>(chunked), 1);
  request.micro_batch = 1;
  expect_same_step(run(), chunked, 1e-5, 1e-5);
}

TEST_P(Passes, Fp8RoundsAsItsIrSays) {
  request = tiny_request(GetParam());
  for (const Recompute level : {Recompute::none, Recompute::activations, Recompute::layers}) {
    request.recompute = level;
    expect_true_fp8_step(*cpu, request, card);
  }
}

// e5m2 has two mantissa bits, so one cast alone is off by about 6%.
TEST_P(Passes, Fp8IsNearFullPrecisionWhetherFusedOrRecomputed) {
  const Step exact = run();
  request.fp8 = true;
  const Step fused = run();
  expect_same_step(fused, exact, 2e-2, 0.25);
  EXPECT_GT(fused.plan.flops.model_fp8, fused.plan.flops.model / 2);

  request.fuse = false;
  EXPECT_NEAR(run().summary.loss, fused.summary.loss, 1e-3);
  request.fuse = true;
  request.recompute = Recompute::layers;
  const Step recomputed = run();
  EXPECT_NEAR(recomputed.summary.loss, fused.summary.loss, 1e-6);
  expect_same_step(recomputed, exact, 2e-2, 0.25);
  EXPECT_EQ(count_of<op::QuantizeGroup>(fused), 1);
}

TEST(LossFromOdds, HoldsForTargetsFarBehindTheBestToken) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  const PlanRequest request = small_request("llama");
  const Target& target = cpu->select_kernels(request.kernels());
  const Step truth = run_step(*cpu, request, target, kSteepHead);
  EXPECT_GT(truth.summary.loss, 40);
  expect_same_step(run_step(*cpu, request, CardLike(target, DType::f32), kSteepHead), truth, 1e-4,
                   1e-4);
}

TEST(LossFromOdds, StaysFiniteBeyondItsRange) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  const PlanRequest request = small_request("llama");
  const Step step = run_step(*cpu, request, CardLike(cpu->select_kernels({}), DType::f32), 1e4);
  EXPECT_GT(step.summary.loss, TrainConfig{}.max_loss);
  EXPECT_TRUE(std::isfinite(step.summary.loss) && std::isfinite(step.summary.grad_norm));
}

INSTANTIATE_TEST_SUITE_P(Models, Passes, ::testing::ValuesIn(kSmallModels),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace stoker::testing
