// Attention whose q and k have narrower heads than v.
#include "engine/narrow_keys.h"

#include <algorithm>

#include "backend/cpu/cpu_device.h"
#include "backend/gpu_plan/gpu_target.h"
#include "compile/cost.h"
#include "engine/card_like.h"
#include "engine/truth.h"

namespace stoker::testing {
namespace {

PlanRequest with_narrow_keys(ModelDefinition definition, int64_t length = 24) {
  PlanRequest request = small_request("llama", length);
  request.model.layers = 1;
  request.model.heads = 4;
  request.model.kv_heads = 2;
  request.model.definition = definition;
  return request;
}

// The size of q's heads in each attention of a run, in either direction.
std::vector<int64_t> query_sizes(const RunPlan& plan) {
  std::vector<int64_t> sizes;
  for (const Schedule* schedule : {&plan.pass, &plan.evaluate}) {
    for (const Node& node : schedule->graph.nodes) {
      const auto* backward = std::get_if<op::AttentionBackward>(&node.op);
      const auto* op =
          backward != nullptr ? &backward->forward : std::get_if<op::Attention>(&node.op);
      if (op != nullptr) sizes.push_back(op->q.cols / op->heads.heads);
    }
  }
  return sizes;
}

bool pads_heads(const RunPlan& plan) {
  return std::ranges::any_of(plan.pass.graph.nodes, [](const Node& node) {
    return describe(node).find("pad_heads") != std::string::npos;
  });
}

// A card's own schedule, with the scratch memory that the CPU needs to run it.
class CardOnCpu final : public cuda::GpuTarget {
 public:
  CardOnCpu(const Target& cpu, const std::string& card, const kernels::AttentionNeeds& attention)
      : GpuTarget(card_named(card), attention, false), cpu_(&cpu) {}

  int64_t workspace_bytes(const KernelOp& op) const override { return cpu_->workspace_bytes(op); }

 private:
  const Target* cpu_;
};

class KeysOfSize : public ::testing::TestWithParam<std::pair<int64_t, ModelDefinition>> {
 protected:
  std::unique_ptr<Device> cpu = open_cpu_device(1);
  const Target& own = cpu->select_kernels({});
  const int64_t size = GetParam().first;
  PlanRequest request = with_narrow_keys(GetParam().second);
};

TEST_P(KeysOfSize, MatchFloat64OverSeveralTiles) {
  request = with_narrow_keys(GetParam().second, 70);
  request.model.width = request.model.hidden = request.model.head_size = 32;
  request.model.vocab = 41;
  request.step_sequences = 2;
  expect_true_step(*cpu, request, 1e-5);
}

TEST_P(KeysOfSize, GiveTheSameStepWhenPadded) {
  CardLike card(own, DType::f32);
  card.pads_keys = true;
  const Step truth = run_step(*cpu, request), padded = run_step(*cpu, request, card);
  EXPECT_EQ(query_sizes(truth.plan), std::vector(3, size));
  EXPECT_EQ(query_sizes(padded.plan), std::vector(3, request.model.head_size));
  expect_same_step(padded, truth, 1e-5, 1e-4);
  EXPECT_EQ(padded.plan.flops.model, truth.plan.flops.model);
}

TEST_P(KeysOfSize, ArePaddedOnlyForAKernelThatNeedsIt) {
  const Step truth = run_step(*cpu, request);
  const Step h100 = run_step(*cpu, request, CardOnCpu(own, "h100", kernels::kHopperNeeds));
  const Step a100 = run_step(*cpu, request, CardOnCpu(own, "a100", kernels::kPortableNeeds));
  const int64_t wide = request.model.head_size;
  EXPECT_EQ(pads_heads(h100.plan), size % 8 != 0);
  EXPECT_EQ(query_sizes(h100.plan), std::vector(3, size % 8 == 0 ? size : wide));
  EXPECT_TRUE(pads_heads(a100.plan));
  EXPECT_EQ(query_sizes(a100.plan), std::vector(3, wide));
  expect_same_step(h100, truth, 0.02, 0.15);
  expect_same_step(a100, truth, 0.02, 0.15);
}

TEST_P(KeysOfSize, AreTriedAsTheKernelWillGetThem) {
  const KernelRequest wanted = request.kernels();
  EXPECT_EQ(wanted.heads, (HeadLayout{4, 2, 64, request.length, size}));
  EXPECT_EQ(cuda::one_row(kernels::kHopperNeeds, wanted).query_size(), size % 8 == 0 ? size : 64);
  for (const auto* kernel : {&kernels::kPortableNeeds, &kernels::kCudnnNeeds}) {
    EXPECT_EQ(cuda::one_row(*kernel, wanted).query_size(), 64);
    EXPECT_EQ(cuda::shape_obstacle(*kernel, wanted), "");
  }
}

TEST_P(KeysOfSize, CountOnlyTheirOwnProducts) {
  const RunPlan plan = plan_run(request, own);
  // For each channel of a head: a multiplication and an addition for each key that a query sees.
  const int64_t per_channel = request.model.heads * (request.length + 1);
  const int64_t scores = size * per_channel, values = request.model.head_size * per_channel;
  const int64_t tokens = plan.io.tokens.rows;
  double in_attention = 0;
  for (const Node& node : plan.pass.graph.nodes) {
    if (!std::holds_alternative<op::Matmul>(node.op)) in_attention += cost_of(node.op).flops;
  }
  EXPECT_DOUBLE_EQ(in_attention, static_cast<double>(tokens * (4 * scores + 3 * values)));
  EXPECT_EQ(plan.flops.hardware - plan.flops.model, scores);
}

// Sizes that divide v's and that do not, of which Hopper's kernel takes the multiples of 8.
INSTANTIATE_TEST_SUITE_P(Narrow, KeysOfSize,
                         ::testing::Values(std::pair{4, &define<NarrowKeys<4>>},
                                           std::pair{12, &define<NarrowKeys<12>>},
                                           std::pair{16, &define<NarrowKeys<16>>},
                                           std::pair{24, &define<NarrowKeys<24>>}),
                         [](const auto& info) { return std::to_string(info.param.first); });

}  // namespace
}  // namespace stoker::testing
