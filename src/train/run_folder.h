#pragma once

#include <optional>
#include <string>
#include <utility>

#include "report/metrics_file.h"
#include "train/checkpoint.h"
#include "train/held_folder.h"
#include "train/setup.h"
#include "train/trainer.h"

namespace stoker {

// A run's folder, locked, with what earlier launches left in it. Opening one changes nothing of a
// run that it refuses.
class RunFolder {
 public:
  // Throws InputError when the folder is in use, or holds other data, or holds a run with other
  // settings, data, model code or starting weights.
  RunFolder(const std::string& path, const RunInputs& inputs);

  const RunFiles& files() const { return files_; }
  HeldFolder& held() { return held_; }
  const HeldFolder& held() const { return held_; }

  Provenance provenance(int64_t step = 0) const;

  // The summary of an earlier launch that finished this very run; otherwise absent.
  const JsonView& finished_summary() const { return finished_summary_; }

  // The checkpoint to go on from. It is handed over once, as it keeps its file mapped.
  std::optional<Checkpoint> take_checkpoint() { return std::exchange(checkpoint_, std::nullopt); }

  // What the user set for this launch, as TOML.
  const std::string& given() const { return given_; }

  // What earlier launches of this run took.
  double earlier_seconds() const { return earlier_seconds_; }

  // Says that the finished run's result is not this launch's.
  void explain_finished(const RunInputs& inputs) const;

  // Marks the run as under way, and writes its config and tokenizer. A run that does not go on from
  // a checkpoint here first sets the earlier one aside.
  void begin(const Config& config, const Dataset& data) const;

 private:
  Config written_config() const;
  void take_up_earlier_run(const Config& config);
  void refuse_conflicts(const Config& before, const Config& now) const;
  void refuse_other_origin(const Provenance& before) const;
  void refuse_other_tokenizer(const Tokenizer& tokenizer) const;

  RunFiles files_;
  Provenance provenance_;
  std::string given_;
  HeldFolder held_;
  bool forced_;
  bool resumes_ = false;
  JsonView finished_summary_;
  std::optional<Checkpoint> checkpoint_;
  double earlier_seconds_ = 0;
};

// Keeps a run's metrics, checkpoints and final model in its folder.
class RunRecorder : public Observer {
 public:
  RunRecorder(const RunFolder& folder, const Dataset& data, Engine& engine, int64_t steps_done);

  void on_step(Trainer& trainer, const StepRecord& record) override;
  void on_evaluation(Trainer& trainer, const EvaluationRecord& record) override;
  void on_trained(Trainer& trainer) override;
  void on_checkpoint(Trainer& trainer, CheckpointReason reason) override;

  // Returns when everything is on disk.
  void finish();

 private:
  const RunFolder* folder_;
  const Dataset* data_;
  MetricsFile metrics_;
  CheckpointWriter checkpoints_;  // after metrics_, which its thread syncs
};

}  // namespace stoker
