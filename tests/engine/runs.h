#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "config/settings.h"
#include "core/random.h"
#include "runtime/engine.h"

// Whole models, run for one step, so that two ways of computing it can be compared.
namespace stoker::testing {

using Arguments = std::vector<std::string>;

inline PlanRequest request_for(const std::string& preset, Arguments arguments, int64_t sequences) {
  arguments.insert(arguments.begin(), preset);
  const Config config = Settings::from_arguments(arguments).resolve();
  return {.model = config.model,
          .optim = config.optim,
          .length = config.model.context,
          .step_sequences = sequences};
}

// Each family, and one mixture of their options, at sizes that divide no tile.
inline const std::vector<std::string> kSmallModels = {"autoresearch", "gpt2", "llama", "mixed",
                                                      "nanochat"};

inline PlanRequest small_request(const std::string& name, int64_t context = 24) {
  Arguments settings = {"model.layers=3",   "model.width=128", "model.heads=2",
                        "model.hidden=208", "model.vocab=301", "model.head_size=64"};
  settings.push_back("model.context=" + std::to_string(context));
  settings.emplace_back(name == "gpt2" ? "model.kv_heads=2" : "model.kv_heads=1");
  PlanRequest request = request_for(name == "mixed" ? "autoresearch" : name, settings, 4);
  if (name == "mixed") {
    request.model.norm = NormKind::layer;
    request.model.mlp = ActivationKind::swiglu;
    request.model.bias = request.model.tied_head = true;
    request.model.document_separator = 0;
  }
  return request;
}

// With it the losses of the small models without a cap average about 50, and reach about 100.
inline constexpr double kSteepHead = 28;

// Zipf-like, as text is.
inline std::vector<int32_t> random_rows(const PlanRequest& request) {
  Random random(7);
  std::vector<int32_t> rows(request.step_sequences * (request.length + 1));
  for (int32_t& token : rows) {
    token = static_cast<int32_t>(std::pow(request.model.vocab, random.uniform())) - 1;
  }
  return rows;
}

// No weight is left zero, which would hide the gradients behind it.
inline void randomize(Engine& engine, double head_factor = 1) {
  for (Parameter parameter : engine.plan().weights.parameters.list()) {
    const Init usual = parameter.init;
    const double start = usual.offset + (usual.kind == Init::Kind::constant ? usual.amount : 0);
    const double fan_in = parameter.shape.size() > 1 ? static_cast<double>(parameter.cols()) : 100;
    const double factor = parameter.name == "head" ? head_factor : 1;
    parameter.init = {Init::Kind::uniform, factor / std::sqrt(fan_in)};
    std::vector<float> values(parameter.size());
    initialize(parameter, 3, values);
    for (float& value : values) {
      value = bf16_to_float(float_to_bf16(value + static_cast<float>(start)));
    }
    engine.write(parameter.in(Region::master), values);
  }
}

struct Step {
  GradientSummary summary;
  std::map<std::string, std::vector<float>> gradients;
  RunPlan plan;
};

inline Step run_step(Device& device, const PlanRequest& request, const Target& target,
                     double head_factor = 1) {
  Engine engine(device, plan_run(request, target));
  randomize(engine, head_factor);
  engine.compile();
  engine.poison_arena();
  Step step{engine.compute_gradients(random_rows(request)), {}, engine.plan()};
  for (const Parameter& parameter : step.plan.weights.parameters.list()) {
    step.gradients[parameter.name] = engine.read(parameter.in(Region::gradients));
  }
  return step;
}

inline Step run_step(Device& device, const PlanRequest& request) {
  return run_step(device, request, device.select_kernels(request.kernels()));
}

// Each gradient's error is relative to its own norm. Those that all but cancel, such as the keys'
// bias or a lone scalar, are held to a share of the whole gradient's norm instead.
// Returns the largest of those errors.
inline double expect_same_step(const Step& ours, const Step& truth, double loss_tolerance,
                               double gradient_tolerance) {
  double largest = 0;
  EXPECT_NEAR(ours.summary.loss, truth.summary.loss, loss_tolerance);
  for (const auto& [name, expected] : truth.gradients) {
    const std::vector<float>& found = ours.gradients.at(name);
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      const double difference = found[i] - expected[i];
      error += difference * difference;
      norm += double{expected[i]} * expected[i];
    }
    const double reference = std::max(std::sqrt(norm), 0.01 * truth.summary.grad_norm);
    EXPECT_LE(std::sqrt(error) / reference, gradient_tolerance) << name;
    largest = std::max(largest, std::sqrt(error) / reference);
  }
  return largest;
}

}  // namespace stoker::testing
