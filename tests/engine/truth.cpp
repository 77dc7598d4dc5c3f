#include "engine/truth.h"

#include <bit>
#include <numeric>

#include "engine/evaluator.h"

namespace stoker::testing {
namespace {

double mean_of(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

// Of the step that the engine has just run, in one pass.
Evaluator::Inputs inputs_of(Engine& engine, const std::vector<int32_t>& rows) {
  const RunPlan& plan = engine.plan();
  const int64_t length = plan.request.length;
  const std::vector<float> weights = engine.read(
      in_region(Region::master, DType::f32, 0, 1, plan.weights.parameters.padded_size()));
  Evaluator::Inputs inputs{.length = length, .parameters = {weights.begin(), weights.end()}};
  inputs.columns.resize(kModelInputs);
  for (int64_t at = 0; at < std::ssize(rows); ++at) {
    if (at % (length + 1) == length) continue;
    inputs.columns[kTokensInput].push_back(rows[at]);
    inputs.columns[kTargetsInput].push_back(rows[at + 1]);
  }
  inputs.loss_scale = 1 / static_cast<double>(inputs.columns[kTokensInput].size());
  if (plan.io.seeds) {
    for (const float bits : engine.read(plan.io.seeds)) {
      inputs.columns[kSeedInput].push_back(std::bit_cast<int32_t>(bits));
    }
  }
  return inputs;
}

Step step_of(const Evaluator& both_passes, const Parameters& parameters) {
  const std::vector<double> all = both_passes.gradients();
  const double squares = std::inner_product(all.begin(), all.end(), all.begin(), 0.0);
  Step step{{mean_of(both_passes.result()), std::sqrt(squares)}};
  for (const Parameter& parameter : parameters.list()) {
    const auto first = all.begin() + parameter.offset;
    step.gradients[parameter.name].assign(first, first + parameter.size());
  }
  return step;
}

}  // namespace

void expect_true_step(Device& device, const PlanRequest& request, double tolerance) {
  Engine engine(device, plan_run(request, device.select_kernels(request.kernels())));
  randomize(engine);
  engine.poison_arena();
  const GradientSummary summary = engine.compute_gradients(random_rows(request));
  Evaluator::Inputs inputs = inputs_of(engine, random_rows(request));
  const ir::Graph model = trace(request.model).graph;
  const Evaluator training(model, inputs);
  EXPECT_NEAR(summary.loss / mean_of(training.result()), 1, tolerance);

  double squares = 0;
  for (const Parameter& parameter : engine.plan().weights.parameters.list()) {
    Random random(1, parameter.name);
    std::vector<double> direction;
    double slope = 0, own_squares = 0;
    for (const double gradient : engine.read(parameter.in(Region::gradients))) {
      slope += gradient * direction.emplace_back(random.normal());
      own_squares += gradient * gradient;
    }
    squares += own_squares;
    EXPECT_NEAR(slope, training.slope(parameter.offset, direction),
                10 * tolerance * std::max(std::sqrt(own_squares), 0.01 * summary.grad_norm))
        << parameter.name;
  }
  EXPECT_NEAR(std::sqrt(squares) / summary.grad_norm, 1, tolerance) << "the padding has a gradient";

  inputs.columns[kSeedInput].assign(inputs.columns[kTokensInput].size(), 0);
  inputs.columns[kTargetsInput][1] = -1;
  const std::vector<double> expected = Evaluator(model, inputs).result();
  engine.poison_arena();
  const std::vector<float> losses =
      engine.row_losses(inputs.columns[kTokensInput], inputs.columns[kTargetsInput]);
  for (size_t token = 0; token < losses.size(); ++token) {
    ASSERT_NEAR(losses[token], expected[token], tolerance * mean_of(expected)) << token;
  }
}

void expect_true_fp8_step(Device& device, PlanRequest request, const Target& target) {
  request.fp8 = false;
  const Step exact = run_step(device, request);
  request.fp8 = true;
  Engine engine(device, plan_run(request, target));
  randomize(engine);
  const RunPlan& plan = engine.plan();
  const Parameters& parameters = plan.weights.parameters;
  std::vector<int32_t> rows = random_rows(request);
  engine.compute_gradients(rows);
  expect_same_step(step_of(Evaluator(plan.ir, inputs_of(engine, rows)), parameters), exact, 1e-5,
                   1e-4);

  // Now and then f32 and f64 fall on two sides of an FP8 rounding, and all that follows differs.
  // A wrong term shows on any tokens, so it is enough that some agree.
  constexpr int kTries = 8;
  for (int attempt = 1;; ++attempt) {
    std::vector<std::pair<DType, float>> scales;
    for (const Fp8Site& site : plan.fp8_sites) {
      scales.emplace_back(site.dtype, engine.read(fp8_scale_of(std::ssize(scales))).front());
    }
    engine.poison_arena();
    Step step{engine.compute_gradients(rows)};
    for (const Parameter& parameter : parameters.list()) {
      step.gradients[parameter.name] = engine.read(parameter.in(Region::gradients));
    }
    Evaluator::Inputs inputs = inputs_of(engine, rows);
    inputs.fp8_scales = scales;
    const Step truth = step_of(Evaluator(plan.ir, inputs), parameters);
    if (attempt == kTries || expect_same_step(step, truth, 0.1, 1) <= 1e-4) {
      expect_same_step(step, truth, 1e-5, 1e-4);
      return;
    }
    for (int32_t& token : rows) token = static_cast<int32_t>((token + 5) % request.model.vocab);
  }
}

}  // namespace stoker::testing
