#include "report/step_benchmark.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "core/progress.h"
#include "core/random.h"
#include "train/trainer.h"

namespace stoker {
namespace {

// Kernel by kernel, steps are timed until they have taken this long, or are this many.
constexpr double kProfileMs = 250;
constexpr int64_t kMostProfiledSteps = 20;

// Token t has a probability in proportion to 1 / (t + 1), much as in real text.
auto zipf_batches(int64_t vocab, uint64_t seed) {
  std::vector<double> cumulative(vocab);
  double total = 0;
  for (int64_t token = 0; token < vocab; ++token) {
    cumulative[token] = total += 1 / static_cast<double>(token + 1);
  }
  return [cumulative, seed](int64_t steps_done, std::span<int32_t> rows) {
    Random random(seed + steps_done, "zipf");
    for (int32_t& token : rows) {
      const double draw = random.uniform() * cumulative.back();
      token = static_cast<int32_t>(
          std::upper_bound(cumulative.begin(), cumulative.end() - 1, draw) - cumulative.begin());
    }
  };
}

class Stopwatch : public Observer {
 public:
  Stopwatch(double seconds, StepBenchmark& result) : seconds_(seconds), result_(&result) {}

  void on_step(Trainer& trainer, const StepRecord& record) override {
    result_->last_loss = record.loss;
    if (record.step == 1) {
      result_->first_step_seconds = trainer.now();
      result_->first_loss = record.loss;
    }
    if (record.step <= trainer.config().train.untimed_steps) return;
    if (!profiling_) {
      result_->step_ms.push_back(record.step_ms);
      progress_.update(record.seconds / seconds_, fmt::format("{:.1f} ms", record.step_ms));
      profiling_ = record.seconds >= seconds_;
      if (profiling_) trainer.engine().record_times(&runs);
    } else {
      profiled_ms_ += record.step_ms;
      if (++profiled_steps == kMostProfiledSteps || profiled_ms_ >= kProfileMs) trainer.stop();
    }
  }

  std::vector<TimedRun> runs;
  int64_t profiled_steps = 0;

 private:
  double seconds_;
  StepBenchmark* result_;
  Progress progress_{"timing steps"};
  bool profiling_ = false;
  double profiled_ms_ = 0;
};

std::vector<KernelTime> time_by_kernel(const Stopwatch& stopwatch, const Runtime& runtime) {
  const double share = 1 / static_cast<double>(stopwatch.profiled_steps);
  std::map<std::pair<std::string, std::string>, KernelTime> groups;
  for (const TimedRun& run : stopwatch.runs) {
    for (size_t i = 0; i < run.times.size(); ++i) {
      const Node& node = run.graph->nodes[i];
      const std::pair key{describe(node), runtime.target().kernel_name(node.op)};
      KernelTime& group = groups.try_emplace(key, KernelTime{key.first, key.second}).first->second;
      const Cost cost = cost_of(node.op);
      group.launches += share;
      group.ms += share * run.times[i].duration_ms;
      group.flops += share * cost.flops;
      group.bytes += share * cost.bytes;
      if (const auto floor = floor_ms(cost, runtime.peaks())) {
        group.floor_ms = group.floor_ms.value_or(0) + share * *floor;
      }
    }
  }
  std::vector<KernelTime> kernels;
  for (const auto& [key, group] : groups) kernels.push_back(group);
  std::sort(kernels.begin(), kernels.end(), [](auto& a, auto& b) { return a.ms > b.ms; });
  return kernels;
}

}  // namespace

double StepBenchmark::mean_ms() const {
  return std::accumulate(step_ms.begin(), step_ms.end(), 0.0) / static_cast<double>(step_ms.size());
}

StepBenchmark benchmark_steps(Config config, Runtime& runtime, double seconds) {
  // The stopwatch ends the run, so the schedule stays at its start.
  config.train.steps = std::numeric_limits<int32_t>::max();
  config.train.tokens = 0;
  config.train.seconds = 0;
  config.train.warmup = 0;
  // FP8 repeats its first steps' passes until its scales have settled.
  config.train.untimed_steps = runtime.plan().request.fp8 ? 3 : 1;

  StepBenchmark result;
  Stopwatch stopwatch(seconds, result);
  runtime.engine().initialize(config.train.seed);
  Trainer(config, runtime.engine(),
          {.batches = zipf_batches(config.model.vocab, config.train.seed),
           .peaks = runtime.peaks(),
           .observers = {&stopwatch}})
      .run();
  runtime.engine().record_times(nullptr);
  result.kernels = time_by_kernel(stopwatch, runtime);
  return result;
}

}  // namespace stoker
