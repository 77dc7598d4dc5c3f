#include "train/trainer.h"

#include <gmock/gmock.h>

#include <cmath>

#include "core/scratch_folder.h"
#include "train/setup.h"

namespace stoker {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr Peaks kH100{989.4, 1978.9, 3350};

// Each step takes a quarter of a second, and each evaluation an hour.
class FakeRun : public Observer {
 public:
  explicit FakeRun(const std::vector<std::string>& more)
      : config_(small_config(more)), runtime(config_, Purpose::training) {
    runtime.engine().initialize(0);
  }

  Ending run() {
    const auto batches = [](int64_t, std::span<int32_t> rows) {
      for (size_t i = 0; i < rows.size(); ++i) rows[i] = static_cast<int32_t>(i % 7);
    };
    const auto evaluate = [this](const auto&) {
      time_ += 3600;
      return Evaluation{.loss = 1};
    };
    // The loop asks before each step whether to stop.
    const auto interrupted = [this] {
      if (!std::exchange(step_begun_, true)) time_ += 0.25;
      return false;
    };
    Trainer trainer(config_, runtime.engine(),
                    {batches, evaluate, interrupted, [this] { return time_; }, kH100, {this}});
    const Ending ending = trainer.run();
    tokens_per_second = trainer.tokens_per_second();
    return ending;
  }

  void on_step(Trainer& trainer, const StepRecord& record) override {
    step_begun_ = false;
    steps.push_back(record);
    events.push_back(fmt::format("step {}", record.step));
    after_step(trainer);
  }
  void on_evaluation(Trainer&, const EvaluationRecord&) override { events.push_back("evaluate"); }
  void on_trained(Trainer&) override { events.push_back("trained"); }
  void on_checkpoint(Trainer&, CheckpointReason) override { events.push_back("save"); }

 private:
  static Config small_config(const std::vector<std::string>& more) {
    Settings settings =
        Settings::from_arguments({"tiny", "model.layers=1", "model.width=16", "model.context=8",
                                  "model.vocab=8", "train.batch_tokens=32", "train.device=cpu"});
    settings.add_arguments(more);
    return settings.resolve();
  }

  Config config_;
  double time_ = 100;
  bool step_begun_ = false;

 public:
  Runtime runtime;
  std::function<void(Trainer&)> after_step = [](Trainer&) {};
  std::vector<StepRecord> steps;
  std::vector<std::string> events;
  std::optional<double> tokens_per_second;
};

TEST(Trainer, AFakeClockGivesExactThroughput) {
  FakeRun run({"train.seconds=2", "eval.every_steps=3"});
  EXPECT_EQ(run.run(), Ending::done);
  ASSERT_EQ(run.steps.size(), 8U);
  EXPECT_EQ(run.tokens_per_second, 128);
  for (const StepRecord& step : run.steps) EXPECT_EQ(step.step_ms, 250);
  const auto flops = static_cast<double>(run.runtime.plan().flops.model);
  EXPECT_DOUBLE_EQ(*run.steps[0].mfu_percent, 100 * 128 * flops / 989.4e12);
}

TEST(Trainer, TheRateFollowsTheClockPastTheUntimedSteps) {
  FakeRun run({"train.seconds=1", "train.untimed_steps=2", "optim.lr=0.5", "optim.warmdown=0.5"});
  run.run();
  std::vector<double> rates;
  for (const StepRecord& step : run.steps) rates.push_back(step.lr);
  EXPECT_THAT(rates, ElementsAre(0.5, 0.5, 0.5, 0.5, 0.5, 0.25));
  EXPECT_EQ(run.tokens_per_second, 128);
}

TEST(Trainer, TheModelIsSavedBeforeTheLastEvaluation) {
  FakeRun run({"train.steps=4", "eval.every_steps=2", "checkpoint.every_steps=2",
               "checkpoint.every_seconds=0"});
  run.run();
  EXPECT_THAT(run.events, ElementsAre("step 1", "step 2", "save", "evaluate", "step 3", "step 4",
                                      "trained", "save", "evaluate"));
}

TEST(Trainer, SavesBySecondsAndWhenAnObserverStopsIt) {
  FakeRun run({"train.steps=9", "checkpoint.every_seconds=0.5"});
  run.after_step = [](Trainer& trainer) {
    if (trainer.state().step == 3) trainer.stop();
  };
  EXPECT_EQ(run.run(), Ending::stopped);
  EXPECT_THAT(run.events, ElementsAre("step 1", "step 2", "save", "step 3", "save"));
}

TEST(Trainer, ANanStopsItAtThatStepWithoutSaving) {
  FakeRun run({"train.steps=9"});
  run.after_step = [](Trainer& trainer) {
    const Value first = trainer.engine().state().front().value;
    trainer.engine().write(first, std::vector<float>(first.size(), NAN));
  };
  EXPECT_THAT(error_of<RunError>([&] { run.run(); }), HasSubstr("diverged at step 2"));
  EXPECT_THAT(run.events, ElementsAre("step 1"));
}

TEST(Spikes, AZScoreNeedsAFullWindow) {
  EXPECT_EQ(z_score(9, {100, 1, 3, 1, 3}, 4), 7);
  EXPECT_FALSE(z_score(9, {1, 3, 1}, 4));
  EXPECT_FALSE(z_score(9, {2, 2}, 2));
}

TEST(Throughput, MatchesAutoresearchsPublishedCount) {
  const FlopCounts flops =
      count_flops(trace(Settings::from_arguments({"autoresearch"}).resolve().model).graph, 2048);
  EXPECT_EQ(flops.model, 217'092'096);
  EXPECT_EQ(flops.dense, 239'078'400);
  EXPECT_EQ(flops.hardware, 223'913'472);
  EXPECT_NEAR(utilization(flops, kH100, 524'288 / 0.312)->mfu_percent, 36.9, 0.05);
  EXPECT_FALSE(utilization(flops, Peaks{}, 1000));
}

TEST(Throughput, Fp8WorkIsWeighedByItsOwnPeak) {
  const FlopCounts flops{
      .model = 300, .dense = 400, .hardware = 500, .model_fp8 = 200, .hardware_fp8 = 300};
  const Utilization use = *utilization(flops, {1, 2}, 1e9);
  EXPECT_DOUBLE_EQ(use.mfu_percent, 20);
  EXPECT_DOUBLE_EQ(use.mfu_dense_percent, 30);
  EXPECT_DOUBLE_EQ(use.hfu_percent, 35);
}

TEST(Throughput, AFloorIsTheLongerOfArithmeticAndTraffic) {
  const Peaks peaks = peaks_of(card_named("h100"));
  EXPECT_NEAR(*floor_ms({687e9, 1e9}, peaks), 1, 1e-9);
  EXPECT_NEAR(*floor_ms({1296e9, 1e9, true}, peaks), 1, 1e-9);
  EXPECT_NEAR(*floor_ms({687e9, 6e9}, peaks), 2, 1e-9);
  EXPECT_NEAR(*floor_ms({687e9, 0}, peaks_of(card_named("a100"))), 989.4 / 312, 1e-9);
}

}  // namespace
}  // namespace stoker
