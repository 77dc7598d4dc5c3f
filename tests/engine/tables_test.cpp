// Sparse tables, against the same model with an ordinary embedding.
#include <gmock/gmock.h>

#include "backend/cpu/cpu_device.h"
#include "compile/cost.h"
#include "core/error.h"
#include "engine/runs.h"
#include "engine/sketch.h"
#include "optim/rules.h"

namespace stoker::testing {
namespace {

// One table is looked up twice, and another comes before a dense matrix.
template <Role kRole, int64_t kRows = 23>
PlanRequest with_tables() {
  PlanRequest request = sketch([](ModelBuilder& m, Expr x) {
    const Expr twice = m.matrix("twice", kRows, 32, kAnyInit, kRole);
    x = x + gather(twice, ngram_hash(m.tokens, 2, kRows)) * gather(twice, m.tokens % kRows);
    const Expr narrow =
        gather(m.matrix("narrow", kRows, 5, kAnyInit, kRole), ngram_hash(m.tokens, 3, kRows, 1));
    return tanh(x + m.linear("up", narrow, 32, kAnyInit));
  });
  request.step_sequences = 6;
  request.optim->grouping = [](const Parameter&, const OptimConfig&, const ModelConfig&) {
    return ParameterGroup{"all", [](Update& u) {
                            const Expr steps = u.state("steps"), sum = u.state("sum");
                            u.set(steps, steps + 1);
                            return u.weights -
                                   u.gradient / sqrt(1 + u.set(sum, sum + square(u.gradient)));
                          }};
  };
  return request;
}

class Tables : public ::testing::Test {
 protected:
  RunPlan planned(const PlanRequest& request) { return plan_run(request, cpu->select_kernels({})); }

  static std::vector<float> state(Engine& engine, const std::string& name) {
    const std::vector<StateTensor> all = engine.state();
    return engine.read(
        all.at(std::ranges::find(all, name, &StateTensor::name) - all.begin()).value);
  }

  std::unique_ptr<Device> cpu = open_cpu_device(1);
};

TEST_F(Tables, TrainAsEmbeddingsDoInAnyNumberOfPasses) {
  for (const int64_t micro_batch : {6, 2, 1}) {
    PlanRequest request = with_tables<Role::table>();
    request.micro_batch = micro_batch;
    Engine sparse(*cpu, planned(request)), dense(*cpu, planned(with_tables<Role::embedding>()));
    randomize(sparse);
    randomize(dense);
    std::vector<int32_t> rows = random_rows(request);
    for (int step = 0; step < 3; ++step) {
      for (int32_t& token : rows) token = (7 * token + 3) % 50;
      for (const SparseGradient& gradient : sparse.plan().sparse) {
        cpu->fill(sparse.address(gradient.values), 0xFF, gradient.values.bytes());
      }
      sparse.poison_arena();
      const GradientSummary ours = sparse.compute_gradients(rows),
                            theirs = dense.compute_gradients(rows);
      EXPECT_NEAR(ours.loss, theirs.loss, 1e-5);
      EXPECT_NEAR(ours.grad_norm, theirs.grad_norm, 1e-5);
      for (Engine* engine : {&sparse, &dense}) engine->update({.gradient_scale = 0.5});
    }
    for (const StateTensor& tensor : dense.state()) {
      if (tensor.name.starts_with("steps.")) continue;
      EXPECT_THAT(state(sparse, tensor.name),
                  ::testing::Pointwise(::testing::FloatNear(1e-6F), dense.read(tensor.value)))
          << tensor.name;
    }
  }
}

TEST_F(Tables, OnlyTheRowsThatWereReadAreUpdatedAndEachOnce) {
  PlanRequest request = with_tables<Role::table, 1000>();
  request.micro_batch = 2;
  Engine engine(*cpu, planned(request));
  randomize(engine);
  engine.compute_gradients(random_rows(request));
  engine.update({});
  const std::vector<float> steps = state(engine, "steps.layers.0.twice");
  const std::vector<float> sums = state(engine, "sum.layers.0.twice");
  for (size_t at = 0; at < steps.size(); ++at) ASSERT_EQ(steps[at], sums[at] > 0 ? 1 : 0) << at;
  EXPECT_GT(std::ranges::count(steps, 1), 32 * 20);
}

TEST_F(Tables, AStepCostsTheSameHoweverManyRowsTheyHave) {
  const auto cost = [&](const PlanRequest& request) {
    RunPlan plan = planned(request);
    double bytes = 0;
    for (const Schedule* schedule : {&plan.pass, &plan.measure, &plan.update}) {
      for (const Node& node : schedule->graph.nodes) bytes += cost_of(node.op).bytes;
    }
    return std::pair(bytes, plan.bytes_of(Region::gradients));
  };
  EXPECT_EQ(cost(with_tables<Role::table, 1000>()), cost(with_tables<Role::table, 100'000'000>()));
}

TEST_F(Tables, OneThatIsAlsoAMatmulsWeightIsRefused) {
  const PlanRequest request = sketch([](ModelBuilder& m, Expr x) {
    const Expr rows = m.sparse_embedding("table", m.tokens, 32, 32);
    return rows + matmul(x, m.matrix("table", 32, 32, {}), "tied");
  });
  EXPECT_THAT([&] { planned(request); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("table layers.0.table")));
}

}  // namespace
}  // namespace stoker::testing
