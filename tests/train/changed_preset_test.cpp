#include <gmock/gmock.h>

#include "config/presets.h"
#include "core/log.h"
#include "core/scratch_folder.h"
#include "train/job.h"

// A run that began when its preset said something else.
namespace stoker {
namespace {

class ChangedPreset : public ::testing::TestWithParam<std::string_view> {
 protected:
  ChangedPreset() {
    setenv("STOKER_CACHE", (folder / "cache").c_str(), 1);
    std::string lines;
    for (int line = 0; line < 2000; ++line) lines += fmt::format("{} and {}\n\n", line, line % 7);
    write_file(text, lines);
  }

  TrainJob job(const std::string& run, const std::vector<std::string>& more = {}) const {
    Settings settings = Settings::from_arguments(
        {std::string(GetParam()), "model.layers=1", "model.vocab=300", "train.device=cpu"});
    settings.add_arguments(more);
    return {.inputs = open_inputs(settings, text, "", folder / run), .folder = folder / run};
  }

  // The earlier preset differs in plain values, and in all that a dial or a rule derives.
  TrainJob earlier_job(const std::string& run) const {
    TrainJob earlier =
        job(run, {"model.width=32", "model.heads=2", "model.kv_heads=1", "model.hidden=48",
                  "model.context=16", "model.window=3", "train.batch_tokens=64", "train.steps=4",
                  "train.precision=auto", "optim.lr=0.003", "optim.weight_decay=0.07",
                  "optim.schedule=linear", "optim.warmup_steps=1", "eval.tokens=64"});
    earlier.inputs.given = job("none").inputs.given;
    return earlier;
  }

  void begin(const std::string& run) const {
    struct StopAfterTwo : Observer {
      void on_step(Trainer& trainer, const StepRecord& record) override {
        if (record.step == 2) trainer.stop();
      }
    } stop;
    TrainJob first = earlier_job(run);
    first.observers = {&stop};
    ASSERT_EQ(run_job(first).ending, Ending::stopped);
  }

  QuietLog quiet;
  ScratchFolder folder;
  std::string text = folder / "text.txt";
};

TEST_P(ChangedPreset, NeverAltersARunThatHasBegun) {
  const TrainJob whole = earlier_job("whole");
  begin("run");
  const TrainJob resumed = job("run");
  ASSERT_EQ(to_toml(resumed.inputs.config), to_toml(whole.inputs.config));
  EXPECT_EQ(run_job(resumed).figures.find("val_loss").value(),
            run_job(whole).figures.find("val_loss").value());

  EXPECT_EQ(job("run", {"eval.tokens=32"}).inputs.config.eval.tokens, 32);
  EXPECT_EQ(job("run", {"optim.lr=0.004"}).inputs.config.optim.lr, 0.004);
}

INSTANTIATE_TEST_SUITE_P(All, ChangedPreset, ::testing::ValuesIn(preset_names()));

}  // namespace
}  // namespace stoker
