// Optimizer rules, on the engine, against their formulas in float64.
#include <gmock/gmock.h>

#include "backend/cpu/cpu_device.h"
#include "core/error.h"
#include "engine/card_like.h"
#include "engine/ideas.h"
#include "engine/sketch.h"
#include "engine/truth.h"

namespace stoker::testing {
namespace {

using Numbers = std::map<std::string, double>;  // one weight, named "", and its states
using Formula = std::function<void(Numbers&, double gradient, const UpdateSettings&)>;

class Rules : public ::testing::Test {
 protected:
  // Over three steps, for the parameter of that name.
  void expect_follows(const std::string& name, const Formula& formula) {
    Engine engine(*cpu, plan_run(request, cpu->select_kernels({})));
    randomize(engine);
    const std::vector<Parameter>& all = engine.plan().weights.parameters.list();
    const Parameter& parameter = *std::ranges::find(all, name, &Parameter::name);
    std::vector<Numbers> truths;
    for (const float weight : engine.read(parameter.in(Region::master))) {
      truths.push_back({{"", weight}});
    }
    for (const float step : {1.0F, 2.0F, 3.0F}) {
      const UpdateSettings now{
          .schedule = 0.5, .gradient_scale = 0.75, .step = step, .progress = step / 4};
      engine.compute_gradients(random_rows(request));
      const std::vector<float> gradients = engine.read(parameter.in(Region::gradients));
      engine.poison_arena();
      engine.update(now);
      for (size_t i = 0; i < truths.size(); ++i) formula(truths[i], 0.75 * gradients[i], now);
    }
    const std::vector<StateTensor> state = engine.state();
    for (const auto& [prefix, unused] : truths.front()) {
      const auto tensor = std::ranges::find(state, prefix + name, &StateTensor::name);
      ASSERT_NE(tensor, state.end()) << prefix + name;
      EXPECT_EQ(tensor->shape, parameter.shape);
      const std::vector<float> found = engine.read(tensor->value);
      double error = 0, norm = 0;
      for (size_t i = 0; i < truths.size(); ++i) {
        error += std::pow(found[i] - truths[i][prefix], 2);
        norm += std::pow(truths[i][prefix], 2);
      }
      EXPECT_LT(std::sqrt(error / norm), 3e-6) << prefix + name;
    }
  }

  std::unique_ptr<Device> cpu = open_cpu_device(1);
  PlanRequest request =
      sketch([](ModelBuilder& m, Expr x) { return tanh(m.linear("up", x, 37, kAnyInit, true)); });
};

TEST_F(Rules, AdamWDecaysMatricesAndNotVectors) {
  request.optim = {.lr = 0.1, .beta1 = 0.75, .beta2 = 0.875, .epsilon = 0.01, .weight_decay = 0.25};
  for (const double decay : {0.25, 0.0}) {
    const std::string name = decay > 0 ? "layers.0.up" : "layers.0.up.bias";
    expect_follows(name, [&](Numbers& one, double gradient, const UpdateSettings& now) {
      const double m = one["adam_m."] = 0.75 * one["adam_m."] + 0.25 * gradient;
      const double v = one["adam_v."] = 0.875 * one["adam_v."] + 0.125 * gradient * gradient;
      one[""] -=
          0.05 * (decay * one[""] + m / (1 - std::pow(0.75, now.step)) /
                                        (std::sqrt(v / (1 - std::pow(0.875, now.step))) + 0.01));
    });
  }
}

TEST_F(Rules, LionTakesTheMatricesAndLeavesTheRest) {
  request.optim = {.lr = 0.01, .weight_decay = 0.25, .grouping = lion_for_matrices};
  expect_follows("layers.0.up", [](Numbers& one, double gradient, const UpdateSettings&) {
    double& momentum = one["lion_momentum."];
    one[""] -= 0.005 * (std::copysign(1, 0.9 * momentum + 0.1 * gradient) + 0.25 * one[""]);
    momentum = 0.99 * momentum + 0.01 * gradient;
  });
  std::vector<std::string> names;
  for (const StateTensor& tensor : plan_run(request, cpu->select_kernels({})).optimizer.tensors) {
    names.push_back(tensor.name);
  }
  EXPECT_THAT(names, ::testing::UnorderedElementsAre(
                         "adam_m.embed", "adam_v.embed", "lion_momentum.layers.0.up",
                         "adam_m.layers.0.up.bias", "adam_v.layers.0.up.bias", "adam_m.head",
                         "adam_v.head"));
}

TEST_F(Rules, AGroupFollowsItsOwnSchedule) {
  request.optim->grouping = [](const Parameter& parameter, const OptimConfig&, const ModelConfig&) {
    const Rule descent = [](Update& u) { return u.weights - u.schedule * u.gradient; };
    if (parameter.role != Role::head) return ParameterGroup{"rest", descent};
    return ParameterGroup{"head", descent, [](Expr progress) { return square(1 - progress); }};
  };
  expect_follows("head", [](Numbers& one, double gradient, const UpdateSettings& now) {
    one[""] -= std::pow(1 - now.progress, 2) * gradient;
  });
  expect_follows("embed", [](Numbers& one, double gradient, const UpdateSettings& now) {
    one[""] -= now.schedule * gradient;
  });
}

TEST_F(Rules, RmsPropFollowsItsTrapezoid) {
  request.optim->grouping = [](const Parameter&, const OptimConfig&, const ModelConfig&) {
    return ParameterGroup{"all", rmsprop(0.1, 0.875, 0.01), trapezoid(0.6, 0.25)};
  };
  expect_follows("head", [](Numbers& one, double gradient, const UpdateSettings& now) {
    const double v = one["rmsprop_v."] = 0.875 * one["rmsprop_v."] + 0.125 * gradient * gradient;
    const double share = std::min(1.0, 0.25 + 0.75 * (1 - now.progress) / 0.6);
    one[""] -= 0.1 * share * gradient / (std::sqrt(v / (1 - std::pow(0.875, now.step))) + 0.01);
  });
}

TEST_F(Rules, MuonFollowsItsGroupsScheduleAndCeiling) {
  const auto trained = [&](const UpdateSettings& now) {
    Engine engine(*cpu, plan_run(request, cpu->select_kernels({})));
    randomize(engine);
    engine.compute_gradients(random_rows(request));
    engine.poison_arena();
    engine.update(now);
    return engine.read(engine.plan().weights.parameters.list().at(1).in(Region::master));
  };
  request.optim = {.kind = OptimizerKind::muon, .lr = 0.1};
  const auto at_a_half = trained({.schedule = 0.5, .muon_momentum = 0.5, .muon_decay = 0.25});
  EXPECT_NE(trained({.schedule = 1, .muon_momentum = 0.5, .muon_decay = 0.25}), at_a_half);

  request.optim->muon_warmdown = 0.5;
  for (const auto& [schedule, progress] : {std::pair{1.0F, 0.75F}, {0.5F, 0.0F}}) {
    EXPECT_EQ(
        trained(
            {.schedule = schedule, .muon_momentum = 0.5, .muon_decay = 0.25, .progress = progress}),
        at_a_half);
  }
  request.optim->grouping = [](const Parameter& one, const OptimConfig& optim,
                               const ModelConfig& model) {
    ParameterGroup group = preset_group(one, optim, model);
    group.schedule = [](Expr progress) { return 2 * progress; };
    return group;
  };
  EXPECT_EQ(trained({.schedule = 0, .muon_momentum = 0.5, .muon_decay = 0.25, .progress = 0.25}),
            at_a_half);
}

TEST_F(Rules, StatesAreReadAsTheyWereBeforeTheStep) {
  request.optim->grouping = [](const Parameter&, const OptimConfig&, const ModelConfig&) {
    return ParameterGroup{"heavy_ball", [](Update& u) {
                            const Expr before = u.state("before"), oldest = u.state("oldest");
                            const Expr count = u.state("count");
                            u.set(before, u.weights);
                            u.set(oldest, before);
                            u.set(count, count + 1);
                            u.set(u.state("last_step"), u.step);
                            return u.weights - u.gradient + 0.25 * (before - oldest);
                          }};
  };
  expect_follows("head", [](Numbers& one, double gradient, const UpdateSettings& now) {
    one = {{"", one[""] - gradient + 0.25 * (one["before."] - one["oldest."])},
           {"before.", one[""]},
           {"oldest.", one["before."]},
           {"count.", one["count."] + 1},
           {"last_step.", now.step}};
  });
}

TEST_F(Rules, OneThatMixesWeightsOrIsMissingIsRefused) {
  const auto refusal = [&](Grouping grouping) -> std::string {
    request.optim->grouping = grouping;
    try {
      plan_run(request, cpu->select_kernels({}));
    } catch (const InputError& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_THAT(refusal([](const Parameter&, const OptimConfig&, const ModelConfig&) {
                return ParameterGroup{
                    "normed", [](Update& u) { return u.weights - rms_norm(u.gradient, 1e-8); }};
              }),
              ::testing::ContainsRegex("'normed'.*each weight alone"));
  EXPECT_THAT(refusal([](const Parameter&, const OptimConfig&, const ModelConfig&) {
                return ParameterGroup{"empty"};
              }),
              ::testing::HasSubstr("'empty' cannot update embed"));
  EXPECT_THAT(refusal([](const Parameter&, const OptimConfig&, const ModelConfig&) {
                return ParameterGroup{.name = "all", .muon = MuonRule{1, 0.9F, 5}};
              }),
              ::testing::HasSubstr("'all' cannot update layers.0.up.bias"));
}

// All that generated code is made from.
auto structure_of(const RunPlan& plan) {
  std::vector<std::tuple<ir::Op, std::vector<int32_t>, ColumnMap, int64_t, double>> steps;
  for (const Schedule* schedule : {&plan.pass, &plan.update, &plan.evaluate}) {
    for (Node node : schedule->graph.nodes) {
      for (const Body* body : bodies_of(node.op)) {
        for (const stoker::Step& step : body->steps) {
          const double number = step.op == ir::Op::setting ? 0 : step.number;
          steps.emplace_back(step.op, step.in, step.map, step.integer, number);
        }
      }
    }
  }
  return steps;
}

TEST_F(Rules, NoRateOrConstantChangesABody) {
  const CardLike card(cpu->select_kernels({}), DType::bf16);
  for (const std::string& family : kSmallModels) {
    request = small_request(family);
    if (family == "llama") request.optim->grouping = lion_for_matrices;
    request.micro_batch = 2;
    const auto before = structure_of(plan_run(request, card));
    ASSERT_FALSE(before.empty());
    OptimConfig& optim = *request.optim;
    // Equal values, zeros and ones are what a simplifier would take advantage of.
    optim.lr = optim.embed_lr = optim.head_lr = optim.vector_lr = optim.embed_scale_lr = 1;
    optim.beta1 = optim.beta2 = optim.epsilon = request.model.norm_epsilon = 0.5;
    optim.weight_decay = 0;
    request.model.rotary_base = 1;
    if (request.model.logit_cap > 0) request.model.logit_cap = 1;
    request.step_sequences = 6;
    EXPECT_TRUE(structure_of(plan_run(request, card)) == before) << family;
  }
}

}  // namespace
}  // namespace stoker::testing
