// Each algebraic rewrite happens where it should, and keeps the model's values and gradients.
#include <algorithm>

#include "backend/cpu/cpu_device.h"
#include "engine/card_like.h"
#include "engine/sketch.h"
#include "engine/truth.h"

namespace stoker::testing {
namespace {

using ir::Op;

class Rewrites : public ::testing::Test {
 protected:
  void check(const PlanRequest& request) {
    request.fp8 ? expect_true_fp8_step(*cpu, request, own) : expect_true_step(*cpu, request, 1e-5);
    plan = plan_run(request, own);
  }

  std::vector<Expr> nodes(Op op) {
    const std::vector<bool> live = plan.ir.live();
    std::vector<Expr> found;
    for (ir::Id id = 0; id < plan.ir.size(); ++id) {
      if (live[id] && plan.ir[id].op == op) found.push_back({&plan.ir, id});
    }
    return found;
  }

  std::vector<op::Matmul> matmuls() const {
    std::vector<op::Matmul> found;
    for (const Node& node : plan.pass.graph.nodes) {
      if (const auto* matmul = std::get_if<op::Matmul>(&node.op)) found.push_back(*matmul);
    }
    return found;
  }

  bool backward_reads(Expr x) const {
    return std::ranges::any_of(plan.ir.users()[x.id], [&](ir::Id user) {
      return plan.ir[user].origin.phase == Phase::backward;
    });
  }

  int64_t slopes_in_fp8() const {
    return std::ranges::count_if(plan.fp8_sites, [](const Fp8Site& site) {
      return site.name.find("slope") != std::string::npos;
    });
  }

  std::unique_ptr<Device> cpu = open_cpu_device(1);
  const Target& own = cpu->select_kernels({});
  RunPlan plan;
};

Expr mlp(ModelBuilder& m, Expr x, Expr (*activation)(Expr)) {
  return m.linear("down", activation(m.linear("up", x, 48, kAnyInit)), 32, kAnyInit);
}

Expr relu_squared(Expr x) { return square(relu(x)); }

Expr attended(ModelBuilder& m, Expr x, int64_t queries, Expr first_keys = {}) {
  const auto qkv = m.linears("qkv", x, {{"q", queries}, {"k", 32}, {"v", 32}}, kAnyInit, true);
  return attention(qkv[0], qkv[1], qkv[2], 16, m.config.context, first_keys);
}

TEST_F(Rewrites, ANarrowMatmulBecomesRowSums) {
  check(sketch([](ModelBuilder& m, Expr x) { return x * m.linear("gate", x, 8, kAnyInit); }));
  EXPECT_EQ(matmuls().size(), 3) << "the head's";
  check(sketch([](ModelBuilder& m, Expr x) { return x * m.linear("gate", x, 16, kAnyInit); }));
  EXPECT_EQ(matmuls().size(), 6);
}

TEST_F(Rewrites, ARectifiedSquaresRootGivesItsSlope) {
  check(sketch([](ModelBuilder& m, Expr x) { return mlp(m, x, relu_squared); }));
  EXPECT_EQ(nodes(Op::sqrt).size(), 1);
  EXPECT_FALSE(backward_reads(nodes(Op::matmul).front()));
  EXPECT_EQ(matmuls().front().body.sinks.size(), 1);

  check(sketch([](ModelBuilder& m, Expr x) {
    return mlp(m, x, [](Expr h) { return square(maximum(h, -0.25)); });
  }));
  EXPECT_TRUE(nodes(Op::sqrt).empty());
}

TEST_F(Rewrites, ANormsInputFollowsFromTheResultThatAMatmulKeeps) {
  check(sketch(
      [](ModelBuilder& m, Expr x) { return mlp(m, x, [](Expr h) { return rms_norm(h, 0.01); }); }));
  EXPECT_FALSE(backward_reads(nodes(Op::matmul).front()));

  check(sketch([](ModelBuilder& m, Expr x) {
    return mlp(m, x, [](Expr h) { return tanh(rms_norm(h, 0.01)); });
  }));
  EXPECT_TRUE(backward_reads(nodes(Op::matmul).front()));
}

TEST_F(Rewrites, SlicesOfAMatmulThatMeetShareOneKernel) {
  check(sketch([](ModelBuilder& m, Expr x) {
    const Expr both = m.linear("up", x, 64, kAnyInit, true);
    return silu(slice(both, 0, 32)) * slice(both, 32, 32);
  }));
  EXPECT_EQ(matmuls().front().products(), 2);
  EXPECT_EQ(matmuls().front().n(), 32);

  check(sketch([](ModelBuilder& m, Expr x) {
    const Expr both = m.linear("up", x, 64, kAnyInit, true);
    return silu(slice(both, 0, 31)) * slice(both, 31, 31);
  }));
  EXPECT_EQ(matmuls().front().n(), 64);
}

TEST_F(Rewrites, BiasesOfKeysAndValuesNeedNoSumOfTheirGradients) {
  const auto summed_results = [&] {
    std::vector<int64_t> numbers;
    for (const Expr& total : nodes(Op::total)) {
      if (total.in(0).node().op == Op::result) numbers.push_back(total.in(0).node().a);
    }
    return numbers;
  };
  check(sketch([](ModelBuilder& m, Expr x) { return attended(m, x, 32); }));
  EXPECT_EQ(summed_results(), std::vector<int64_t>{1});
  // Values that several heads share.
  check(sketch([](ModelBuilder& m, Expr x) { return attended(m, x, 64); }));
  EXPECT_EQ(summed_results(), (std::vector<int64_t>{1, 3}));
}

TEST_F(Rewrites, ASlopeBetweenFp8MatmulsIsSavedInFp8) {
  PlanRequest request = sketch([](ModelBuilder& m, Expr x) { return mlp(m, x, gelu); });
  request.fp8 = true;
  check(request);
  EXPECT_EQ(slopes_in_fp8(), 1);
  const Body body = matmuls().front().body;
  for (const Sink& sink : body.sinks) EXPECT_EQ(sink.kind, Sink::Kind::cast);
}

TEST_F(Rewrites, ARectifiedSquareInFp8IsItsOwnSlope) {
  PlanRequest request = sketch([](ModelBuilder& m, Expr x) { return mlp(m, x, relu_squared); });
  request.fp8 = true;
  check(request);
  EXPECT_EQ(slopes_in_fp8(), 0);
  EXPECT_EQ(nodes(Op::sqrt).at(0).in(0).node().op, Op::quantize);
  EXPECT_EQ(matmuls().front().body.sinks.size(), 1);
}

TEST_F(Rewrites, ManyTilesAreAddedUpInStages) {
  check(sketch([](ModelBuilder& m, Expr x) {
    return m.linear("up", x, 3 * 277, kAnyInit) * tile(slice(x, 0, 3), 3 * 277);
  }));
  for (Node node : plan.pass.graph.nodes) {
    for (const Body* body : bodies_of(node.op)) EXPECT_LE(body->sources.size(), 32);
  }
}

// The kernels skip the keys before the first query's first key.
TEST_F(Rewrites, FirstKeysNeverFall) {
  const auto losses = [&](PlanRequest request) {
    request.model.context = request.length = 150;
    expect_true_step(*cpu, request, 1e-5);
    return run_step(*cpu, request).summary.loss;
  };
  EXPECT_EQ(losses(sketch([](ModelBuilder& m, Expr x) { return attended(m, x, 32, m.tokens); })),
            losses(sketch([](ModelBuilder& m, Expr x) {
              return attended(m, x, 32, running_max(minimum(m.tokens, m.position())));
            })));
}

TEST_F(Rewrites, ChunksOfTheLossAddUpAComputedHeadsGradient) {
  PlanRequest request = sketch_loss([](ModelBuilder& m, Expr x) {
    const Expr head = tanh(m.matrix("head", m.config.vocab, x.cols(), kAnyInit, Role::head));
    const Expr first = head_loss(x, head, m.targets, m.config.vocab, 0);
    return first + head_loss(detach(sin(x)), head, m.targets, m.config.vocab, 0);
  });
  CardLike card(own, DType::f32);
  card.chunk_rows = 7;
  for (const int64_t sequences : {2, 16}) {  // then there are as many tokens as the head has rows
    request.step_sequences = sequences;
    expect_same_step(run_step(*cpu, request, card), run_step(*cpu, request), 1e-5, 1e-5);
  }
}

// In bf16 a value that is stored differs from the one that its maximum was taken of.
TEST_F(Rewrites, TheLargestIsFoundAgainHoweverItsRowWasRounded) {
  PlanRequest request = sketch([](ModelBuilder& m, Expr x) {
    return mlp(m, x, [](Expr h) { return h - largest(h * 1.1, 24) + largest(h); });
  });
  request.step_sequences = 64;
  const Step truth = run_step(*cpu, request);
  CardLike card(own, DType::bf16);
  for (card.most_epilogue_steps = 1; card.most_epilogue_steps < 20; ++card.most_epilogue_steps) {
    expect_same_step(run_step(*cpu, request, card), truth, 0.01, 0.15);
  }
}

}  // namespace
}  // namespace stoker::testing
