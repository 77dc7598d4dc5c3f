#include <algorithm>

#include "backend/cpu/cpu_device.h"
#include "compile/cost.h"
#include "engine/runs.h"

namespace stoker::testing {
namespace {

int64_t count_forward(const Step& step, const std::string& text) {
  return std::ranges::count_if(step.plan.pass.graph.nodes, [&](const Node& node) {
    return node.phase == Phase::forward && describe(node).find(text) != std::string::npos;
  });
}

int64_t count_named(const Step& step, const std::string& text) {
  return std::ranges::count_if(step.plan.pass.graph.nodes, [&](const Node& node) {
    return describe(node).find(text) != std::string::npos;
  });
}

template <typename Kind>
int64_t count_of(const Step& step) {
  return std::ranges::count_if(step.plan.pass.graph.nodes, [](const Node& node) {
    return std::holds_alternative<Kind>(node.op);
  });
}

// The CPU has a kernel for every fusion, even those that do not pay there.
class FusesAll final : public Target {
 public:
  explicit FusesAll(const Target& cpu) : cpu_(&cpu) {}

  DType compute_type() const override { return cpu_->compute_type(); }
  bool can_fuse(const Op& /*op*/) const override { return true; }
  int64_t workspace_bytes(const Op& op) const override { return cpu_->workspace_bytes(op); }
  std::string kernel_name(const Op& op) const override { return cpu_->kernel_name(op); }
  int64_t loss_chunk_rows(int64_t /*vocab*/) const override { return 40; }

 private:
  const Target* cpu_;
};

class Passes : public ::testing::TestWithParam<std::string> {
 protected:
  Step run() { return run_step(*cpu, request); }

  std::unique_ptr<Device> cpu = open_cpu_device(1);
  PlanRequest request = small_request(GetParam());
};

TEST_P(Passes, FusedEqualsUnfused) {
  const Step fused = run();
  request.fuse = false;
  const Step unfused = run();
  expect_same_step(fused, unfused, 1e-6, 1e-5);
  EXPECT_EQ(count_of<op::Activation>(unfused), 3);
  EXPECT_EQ(count_of<op::Activation>(fused) + count_of<op::ActivationBackward>(fused) +
                count_of<op::Rotary>(fused) + count_of<op::RotaryBackward>(fused),
            0);
  EXPECT_EQ(count_forward(fused, "+value_embed"), count_of<op::ValueEmbed>(unfused));
  if (GetParam() == "gpt2") {
    EXPECT_EQ(4 * count_of<op::ColumnSum>(fused), count_of<op::ColumnSum>(unfused));
  }
  EXPECT_EQ(count_forward(fused, "+residual"), 6);
  EXPECT_EQ(count_of<op::MatmulNorm>(fused), 6);
  EXPECT_GE(count_of<op::MatmulNormBackward>(fused), 6);
  EXPECT_EQ(count_named(fused, "+head_dots"), 3);
}

TEST_P(Passes, LossFromOddsEqualsCrossEntropy) {
  const Step fused = run_step(*cpu, request, FusesAll(cpu->select_kernels(request.kernels())));
  request.fuse = false;
  expect_same_step(fused, run(), 1e-6, 1e-5);
  EXPECT_EQ(count_of<op::CrossEntropy>(fused), 0);
  EXPECT_EQ(count_named(fused, "+softmax_odds"), 3);
}

TEST_P(Passes, TheHeadsInputGradientKeepsItsTinyTermsInFp8) {
  request.fp8 = request.fp8_head = true;
  const RunPlan plan = plan_run(request, cpu->select_kernels(request.kernels()));
  const std::vector<Node>& nodes = plan.pass.graph.nodes;
  const auto node = std::ranges::find(nodes, "head.d_input", &Node::label);
  ASSERT_NE(node, nodes.end());
  EXPECT_TRUE(is_fp8(matmul_in(node->op)->a.dtype) && matmul_in(node->op)->has_tiny_terms);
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

// e5m2 has two mantissa bits, so one cast alone is off by about 6%.
TEST_P(Passes, Fp8IsNearFullPrecisionWhetherFusedOrRecomputed) {
  const Step exact = run();
  request.fp8 = true;
  const Step fused = run();
  expect_same_step(fused, exact, 2e-2, 0.25);
  EXPECT_GT(fused.plan.flops.model_fp8, fused.plan.flops.model / 2);

  request.recompute = Recompute::layers;
  expect_same_step(run(), fused, 1e-6, 1e-5);
  request.recompute = Recompute::none;
  request.fuse = false;
  const Step unfused = run();
  expect_same_step(unfused, exact, 2e-2, 0.25);
  EXPECT_NEAR(unfused.summary.loss, fused.summary.loss, 1e-3);
  EXPECT_LT(count_of<op::Quantize>(fused), count_of<op::Quantize>(unfused));
  EXPECT_EQ(count_of<op::QuantizeGroup>(fused), 1);
}

TEST(LossFromOdds, HoldsForTargetsFarBehindTheBestToken) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  const PlanRequest request = small_request("llama");
  const Target& target = cpu->select_kernels(request.kernels());
  const Step truth = run_step(*cpu, request, target, kSteepHead);
  EXPECT_GT(truth.summary.loss, 40);
  expect_same_step(run_step(*cpu, request, FusesAll(target), kSteepHead), truth, 1e-4, 1e-4);
}

TEST(LossFromOdds, StaysFiniteBeyondItsRange) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  const PlanRequest request = small_request("llama");
  const Step step = run_step(*cpu, request, FusesAll(cpu->select_kernels(request.kernels())), 1e4);
  EXPECT_GT(step.summary.loss, TrainConfig{}.max_loss);
  EXPECT_TRUE(std::isfinite(step.summary.loss) && std::isfinite(step.summary.grad_norm));
}

TEST(EmbeddingNorm, GradientMayBeSummedByTokenFirst) {
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  for (const bool embed_mix : {false, true}) {
    PlanRequest request = small_request("autoresearch", 128);
    request.model.vocab = 100;
    request.model.embed_mix = embed_mix;
    const Step fused = run_step(*cpu, request);
    EXPECT_EQ(count_of<op::TableNormBackward>(fused), 1);
    EXPECT_EQ(count_of<op::Mix>(fused), 0);
    request.fuse = false;
    expect_same_step(fused, run_step(*cpu, request), 1e-6, 1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(Models, Passes, ::testing::ValuesIn(kSmallModels),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace stoker::testing
