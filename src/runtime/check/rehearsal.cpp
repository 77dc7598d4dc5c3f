#include "runtime/check/rehearsal.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/log.h"
#include "core/random.h"

namespace stoker {
namespace {

// The model's own starting values, since its arithmetic may be finite only near those. Constants
// get some noise, as a zero would hide the gradients behind it. A large tensor repeats its start.
void make_up_weights(Engine& engine) {
  constexpr int64_t kPrimePeriod = 65'521;
  std::vector<float> values;
  for (const Parameter& parameter : engine.plan().weights.parameters.list()) {
    values.resize(std::min(parameter.size(), kPrimePeriod));
    initialize(parameter, 0, values);
    if (parameter.init.kind == Init::Kind::constant) {
      Random random(0, parameter.name);
      // A vector only grows, since it may be a scale that must not be negative.
      const double most = parameter.cols() > 1 ? 1 / std::sqrt(parameter.cols()) : 0.1;
      const double least = parameter.cols() > 1 ? -most : 0;
      for (float& value : values) {
        value += static_cast<float>(std::lerp(least, most, random.uniform()));
      }
    }
    const Value whole = parameter.in(Region::master);
    engine.write(whole.view(0, 1, std::ssize(values)), values);
    auto* start = static_cast<float*>(engine.address(whole));
    for (int64_t done = std::ssize(values); done < whole.size(); done *= 2) {
      engine.device().copy(start + done, start,
                           std::min(done, whole.size() - done) * size_of(DType::f32));
    }
  }
}

// Zipf-like, as text is, and below `limit`.
std::vector<int32_t> make_up_rows(const PlanRequest& request, int64_t limit) {
  Random random(0);
  std::vector<int32_t> rows(request.step_sequences * (request.length + 1));
  for (int32_t& token : rows) token = static_cast<int32_t>(std::pow(limit, random.uniform())) - 1;
  return rows;
}

// A selection that also sends small products to the kernel that large ones may get.
const Target& select_for_check(Device& device, const PlanRequest& request) {
  const QuietLog quiet;  // the run's own selection has said what it passed over
  KernelRequest kernels = request.kernels();
  if (!kernels.deterministic) kernels.matmul = MatmulChoice::hopper;
  return device.select_kernels(kernels);
}

// The second update meets moments that are not zero.
std::vector<const Schedule*> schedules_to_check(const RunPlan& plan) {
  return {&plan.refresh, &plan.pass,   &plan.measure, &plan.evaluate,
          &plan.update,  &plan.update, &plan.average};
}

void check_step(Engine& engine, const Target& target, std::vector<KernelVerdict>& verdicts) {
  // Only these rows of a table then travel to the host.
  constexpr int64_t kMostIds = 1024;
  const RunPlan& plan = engine.plan();
  Device& device = engine.device();
  make_up_weights(engine);
  // This leaves the inputs and fitting FP8 scales in place.
  engine.compute_gradients(
      make_up_rows(plan.request, std::min(plan.request.model.vocab, kMostIds)));
  device.fill(engine.address(in_region(Region::gradients, DType::f32, 0, 0, 0)), 0,
              plan.region_bytes.at(static_cast<size_t>(Region::gradients)));
  const UpdateSettings settings{.schedule = 0.01F, .muon_momentum = 0.9F, .muon_decay = 0.1F};
  device.copy(engine.address(plan.io.settings), &settings, sizeof(settings));
  device.synchronize();
  for (const Schedule* schedule : schedules_to_check(plan)) {
    if (!run_in_lockstep(engine, *schedule, target, verdicts)) return;
  }
}

}  // namespace

PlanRequest short_request(const RunPlan& plan) {
  constexpr int64_t kLargeHead = int64_t{1} << 25, kFp8Multiple = 16;
  PlanRequest request = plan.request;
  const bool has_large_head = request.model.vocab * request.model.width > kLargeHead;
  request.length = std::min<int64_t>(request.length, has_large_head ? 128 : 256);
  const int64_t enough_for_fp8 = kFp8Multiple / std::gcd(request.length, kFp8Multiple);
  request.micro_batch = std::min(request.micro_batch, std::max<int64_t>(enough_for_fp8, 2));
  request.step_sequences = request.micro_batch * request.ranks;
  request.memory_bytes = request.batch_doublings = request.window_doublings = 0;
  request.model.ngram_rows = std::min<int64_t>(request.model.ngram_rows, 1024);
  return request;
}

std::vector<KernelVerdict> check_kernels(Device& device, const RunPlan& plan) {
  const Target& target = select_for_check(device, plan.request);
  RunPlan small = plan_run(short_request(plan), target);
  // With one rank's share of the state, it takes every rank's pass: sparse gradients expect them
  // all.
  small.request.rank = 0;
  small.request.ranks = 1;
  std::vector<KernelVerdict> verdicts;
  const auto passes = [&](const auto& work) {
    try {
      work();
      return true;
    } catch (const RunError& error) {
      verdicts.push_back({.fault = error.what()});
      return false;
    }
  };
  // The run's kernels compile along with them, on the same cores.
  std::vector graphs{&plan.pass.graph, &plan.evaluate.graph};
  for (const Schedule* schedule : schedules_to_check(small)) graphs.push_back(&schedule->graph);
  if (passes([&] { device.prepare(graphs); })) {
    Engine engine(device, std::move(small));  // a lack of memory is no kernel's fault
    passes([&] { check_step(engine, target, verdicts); });
  }
  return verdicts;
}

double time_a_sequence_ms(Device& device, RunPlan plan) {
  constexpr int kTries = 3;  // the first also loads code and times matmuls
  plan.request.step_sequences = plan.request.micro_batch * plan.request.ranks;
  const PlanRequest request = plan.request;
  device.select_kernels(request.kernels());
  Engine engine(device, std::move(plan));
  make_up_weights(engine);
  const std::vector<int32_t> rows = make_up_rows(request, request.model.vocab);
  std::vector<TimedRun> runs;
  engine.record_times(&runs);
  for (int attempt = 0; attempt < kTries; ++attempt) engine.compute_gradients(rows);

  double best_ms = INFINITY;
  for (const TimedRun& run : runs) {
    if (run.graph != &engine.plan().pass.graph) continue;
    best_ms = std::min(best_ms, run.times.back().start_ms + run.times.back().duration_ms);
  }
  return best_ms / static_cast<double>(request.micro_batch);
}

}  // namespace stoker
