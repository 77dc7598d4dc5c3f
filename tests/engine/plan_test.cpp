#include <gmock/gmock.h>

#include "backend/cpu/cpu_device.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "engine/random_models.h"
#include "engine/runs.h"
#include "runtime/fp8_scaling.h"

namespace stoker::testing {
namespace {

RunPlan plan_on_cpu(const PlanRequest& request) {
  return plan_run(request, open_cpu_device(1)->select_kernels(request.kernels()));
}

TEST(Flops, MatchTheReferenceWorkloads) {
  const std::map<std::string, std::array<int64_t, 3>> expected = {
      {"autoresearch", {217'092'096, 239'078'400, 223'913'472}},
      {"gpt2", {797'870'592, 854'438'400, 807'316'992}},
      {"llama", {2'699'145'216, 2'925'527'040, 2'736'912'384}}};
  for (const auto& [preset, counts] : expected) {
    const FlopCounts flops = plan_on_cpu(request_for(preset, {}, 1)).flops;
    EXPECT_EQ((std::array{flops.model, flops.dense, flops.hardware}), counts) << preset;
  }
}

void expect_no_live_overlap(const Schedule& schedule) {
  struct Span {
    int64_t begin, end;
    size_t first, last;
  };
  std::vector<Span> spans;
  std::map<int32_t, size_t> span_of;  // by buffer
  for (size_t node = 0; node < schedule.graph.nodes.size(); ++node) {
    KernelOp op = schedule.graph.nodes[node].op;
    const Operands operands = operands_of(op);
    for (const Value* value : operands.all()) {
      if (!value->is_temporary()) continue;
      if (span_of.try_emplace(value->buffer, spans.size()).second) {
        EXPECT_GT(std::ranges::count(operands.writes, value), 0) << "read before it is written";
        const int64_t offset = schedule.memory.buffer_offsets[value->buffer];
        spans.push_back(
            {offset, offset + schedule.graph.whole_temporary(value->buffer).bytes(), node});
      }
      spans[span_of[value->buffer]].last = node;
    }
    const int64_t offset = schedule.memory.workspace_offsets[node];
    spans.push_back({offset, offset + schedule.memory.workspace_bytes[node], node, node});
  }
  int64_t clashes = 0;
  for (const Span& a : spans) {
    EXPECT_LE(a.end, schedule.memory.arena_bytes);
    for (const Span* b = spans.data(); b != &a; ++b) {
      clashes += static_cast<int64_t>(std::max(a.begin, b->begin) < std::min(a.end, b->end) &&
                                      a.first <= b->last && b->first <= a.last);
    }
  }
  EXPECT_EQ(clashes, 0);
}

TEST(MemoryPlan, LiveTensorsNeverShareBytesInRandomModels) {
  Random random(11);
  const auto coin = [&] { return random.below(2) == 1; };
  for (int trial = 0; trial < 60; ++trial) {
    PlanRequest request = small_request("autoresearch", 4 * (1 + random.below(200)));
    ModelConfig& model = request.model;
    model.layers = 1 + random.below(4);
    model.norm = static_cast<NormKind>(random.below(3));
    model.positions = static_cast<Positions>(random.below(3));
    model.mlp = static_cast<ActivationKind>(1 + random.below(3));
    for (bool* option : {&model.bias, &model.tied_head, &model.qk_norm, &model.embed_norm,
                         &model.embed_mix, &model.value_embeddings, &request.fp8, &request.fuse}) {
      *option = coin();
    }
    request.recompute = static_cast<Recompute>(random.below(3));
    const RunPlan plan = plan_on_cpu(trial % 4 == 0 ? random_request(trial, false) : request);
    SCOPED_TRACE(trial);
    expect_no_live_overlap(plan.pass);
    expect_no_live_overlap(plan.evaluate);
  }
}

TEST(MemoryPlan, ShrinksTheMicroBatchThenRecomputesThenRefuses) {
  PlanRequest request = request_for("gpt2", {}, 4);
  request.micro_batch = 1;
  const int64_t one_sequence = plan_on_cpu(request).peak_bytes();
  request.micro_batch = 0;
  request.memory_bytes = one_sequence;
  EXPECT_EQ(plan_on_cpu(request).request.recompute, Recompute::none);
  for (const Recompute expected : {Recompute::activations, Recompute::layers}) {
    --request.memory_bytes;
    const RunPlan plan = plan_on_cpu(request);
    EXPECT_EQ(plan.request.recompute, expected);
    EXPECT_EQ(plan.passes_per_step(), 4);
    request.memory_bytes = plan.peak_bytes();
  }
  --request.memory_bytes;
  EXPECT_THAT([&] { plan_on_cpu(request); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("train.memory_gib")));
}

TEST(Fp8Scale, CoversWhatWasSeenAndAsksForARepeatOnlyWhenFarOff) {
  Random random(5);
  for (int trial = 0; trial < 1000; ++trial) {
    const DType dtype = trial % 2 == 0 ? DType::e4m3 : DType::e5m2;
    const auto amax = static_cast<float>(std::exp2(50 * random.uniform() - 30));
    const float scale = adapt_fp8_scale({1, amax}, dtype).next.scale;
    EXPECT_GT(scale * largest_fp8(dtype), 1.9 * amax);
    EXPECT_LT(scale * largest_fp8(dtype), 33 * amax);
    EXPECT_FALSE(adapt_fp8_scale({scale, 3 * amax}, dtype).was_poor);
    EXPECT_TRUE(adapt_fp8_scale({scale, 100 * amax}, dtype).was_poor);
    EXPECT_TRUE(adapt_fp8_scale({scale, 1e-5F * amax}, dtype).was_poor);
  }
  EXPECT_EQ(adapt_fp8_scale({0.25, 0}, DType::e4m3).next.scale, 0.25);
  EXPECT_EQ(adapt_fp8_scale({0.25, NAN}, DType::e4m3).next.scale, 0.25);
}

TEST(Cards, AreFoundAsTypedAndAsDriversNameThem) {
  const std::map<std::string, std::string> names = {
      {"h100", "H100"},
      {"NVIDIA H100 80GB HBM3", "H100"},
      {"NVIDIA H100 PCIe", "H100 PCIe"},
      {"NVIDIA A100-SXM4-40GB", "A100 40GB"},
      {"rtx4090", "RTX 4090"},
      {"4090", "RTX 4090"},
      {"NVIDIA L4", "L4"},
      {"NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Server"}};
  for (const auto& [typed, name] : names) EXPECT_EQ(card_named(typed).name, name);
  // These have other peaks than the cards that their names contain.
  for (const char* other : {"NVIDIA L40", "NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 3090 Ti"}) {
    EXPECT_EQ(find_card(other), nullptr);
  }
}

TEST(Cards, HaveTheMemoryThatTheirNameGives) {
  EXPECT_EQ(card_named("NVIDIA A100-SXM4-40GB").memory_bytes, 40 * kGiB);
  EXPECT_EQ(card_named("4090 16gb").memory_bytes, 16 * kGiB);
  EXPECT_EQ(card_named("NVIDIA H100 80GB HBM3").memory_bytes, 81559 * kMiB);
  EXPECT_EQ(card_named("L40S 48GB").memory_bytes, 46068 * kMiB);
  EXPECT_THROW(card_named("a100 0gb"), InputError);
}

}  // namespace
}  // namespace stoker::testing
