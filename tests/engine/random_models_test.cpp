// STOKER_RANDOM_MODELS=500 tries that many programs in place of a few dozen.
#include "engine/random_models.h"

#include <cstdlib>
#include <set>

#include "backend/cpu/cpu_device.h"
#include "core/arithmetic.h"
#include "engine/card_like.h"
#include "engine/truth.h"

namespace stoker::testing {
namespace {

constexpr uint64_t kUsualSeeds = 36;

uint64_t seeds() {
  const char* wanted = std::getenv("STOKER_RANDOM_MODELS");
  return wanted != nullptr ? std::stoull(wanted) : kUsualSeeds;
}

TEST(RandomModels, UseEveryOpThatAModelCanWrite) {
  for (const bool for_gpu : {false, true}) {
    std::set<ir::Op> used{ir::Op::scatter, ir::Op::total};  // only gradients have these
    for (uint64_t seed = 0; seed < kUsualSeeds; ++seed) {
      const ir::Graph graph = trace(random_request(seed, for_gpu).model).graph;
      const std::vector<bool> live = graph.live();
      for (ir::Id id = 0; id < graph.size(); ++id) {
        if (live[id]) used.insert(graph[id].op);
      }
    }
    for (auto op = ir::Op::constant; op <= ir::Op::head_loss;
         op = ir::Op(static_cast<int>(op) + 1)) {
      EXPECT_TRUE(used.contains(op)) << name_of(op);
    }
  }
}

class RandomModelOf : public ::testing::TestWithParam<uint64_t> {
 protected:
  std::unique_ptr<Device> cpu = open_cpu_device(1);
  const Target& own = cpu->select_kernels({});
  PlanRequest request = random_request(GetParam(), false);
};

TEST_P(RandomModelOf, MatchesFloat64AndItsDifferences) { expect_true_step(*cpu, request, 1e-5); }

TEST_P(RandomModelOf, GivesOneStepHoweverItIsScheduled) {
  const Step truth = run_step(*cpu, request);
  CardLike card(own, DType::f32), cramped(own, DType::f32);
  card.chunk_rows = 7;
  cramped.pads_keys = true;
  cramped.most_sources = 4 + static_cast<int64_t>(GetParam() % 3);
  cramped.most_epilogue_steps = 2 + GetParam() % 13;
  const auto expect_same = [&](const char* what, const Target& target, auto change) {
    SCOPED_TRACE(what);
    PlanRequest changed = request;
    change(changed);
    expect_same_step(run_step(*cpu, changed, target), truth, 1e-5, 1e-4);
  };
  expect_same("unfused", own, [](PlanRequest& one) { one.fuse = false; });
  expect_same("micro-batch", own, [](PlanRequest& one) { one.micro_batch = 1; });
  expect_same("activations", own, [](PlanRequest& one) { one.recompute = Recompute::activations; });
  expect_same("layers", own, [](PlanRequest& one) { one.recompute = Recompute::layers; });
  expect_same("card", card, [](PlanRequest&) {});
  expect_same("cramped", cramped, [](PlanRequest&) {});
  expect_same("card, layers", card, [](PlanRequest& one) { one.recompute = Recompute::layers; });
}

// A kink, such as a row's largest value, can fall elsewhere in bf16. Many tokens average that out.
TEST_P(RandomModelOf, IsNearInBf16) {
  request.model.width = round_up(request.model.width, 8);
  request.model.hidden = round_up(request.model.hidden, 8);
  request.step_sequences = 256 / request.length;
  const Step truth = run_step(*cpu, request);
  CardLike card(own, DType::bf16);
  if (GetParam() % 2 == 0) card.most_epilogue_steps = 2 + GetParam() % 13;
  request.recompute = static_cast<Recompute>(GetParam() % 3);
  expect_same_step(run_step(*cpu, request, card), truth, 0.02, 0.15);
}

TEST_P(RandomModelOf, RoundsToFp8AsItsIrSays) {
  request.length = 4;  // no context is shorter
  request.step_sequences = 4;
  request.model.width = round_up(request.model.width, 16);
  request.model.hidden = round_up(request.model.hidden, 16);
  request.recompute = static_cast<Recompute>(GetParam() % 3);
  request.fp8_head = GetParam() % 4 != 0;
  expect_true_fp8_step(*cpu, request, own);
  CardLike card(own, DType::f32);
  card.chunk_rows = 7;
  card.most_epilogue_steps = 2 + GetParam() % 13;
  expect_true_fp8_step(*cpu, request, card);
}

// A GPU's tensor cores are fed 16 bytes at a time.
TEST_P(RandomModelOf, GivesTensorCoresAlignedOperands) {
  request = random_request(GetParam(), true);
  request.fp8 = GetParam() % 2 == 1;
  CardLike card(own, DType::bf16);
  card.pads_keys = GetParam() % 4 < 2;
  const RunPlan plan = plan_run(request, card);
  for (const Node& node : plan.pass.graph.nodes) {
    std::vector<Value> operands;
    if (const auto* matmul = std::get_if<op::Matmul>(&node.op)) {
      operands = {matmul->a, matmul->b, matmul->out};
      EXPECT_TRUE(matmul->a.dtype != DType::f32 && matmul->b.dtype != DType::f32) << node.label;
    } else if (const auto* back = std::get_if<op::AttentionBackward>(&node.op)) {
      operands = {back->forward.q, back->forward.k, back->forward.v, back->forward.out,
                  back->d_out};
      operands.insert(operands.end(), back->gradients.begin(), back->gradients.end());
      for (const Value& one : operands) EXPECT_TRUE(!one || one.dtype == DType::bf16);
    }
    for (const Value& one : operands) {
      EXPECT_EQ((one.offset | one.pitch()) * size_of(one.dtype) % 16, 0)
          << name_of(node.op) << " " << node.label;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seed, RandomModelOf, ::testing::Range<uint64_t>(0, seeds()));

}  // namespace
}  // namespace stoker::testing
