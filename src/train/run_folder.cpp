#include "train/run_folder.h"

#include <algorithm>

#include "config/settings.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/log.h"
#include "report/plan_report.h"

namespace stoker {
namespace {

FolderLock make_and_lock(const std::string& path) {
  make_folder(path);
  return {path, FolderLock::IfBusy::refuse};
}

// Absent when there is none that can be read.
JsonView read_summary(const RunFiles& files) {
  try {
    return JsonView::parse(read_file(files.summary(), kMiB), files.summary());
  } catch (const InputError&) {
    return {};
  }
}

Provenance provenance_of(const RunInputs& inputs) {
  if (!inputs.init) return {inputs.data.hash};
  return {inputs.data.hash, inputs.init_path, inputs.init->weights_hash(inputs.config.model)};
}

std::string describe_start(const Provenance& provenance) {
  if (provenance.init.empty()) return "random weights";
  return fmt::format("{} (weights' hash {})", provenance.init, provenance.init_hash);
}

}  // namespace

RunFolder::RunFolder(const std::string& path, const RunInputs& inputs)
    : files_{path},
      provenance_(provenance_of(inputs)),
      lock_(make_and_lock(path)),
      checkpoint_(Checkpoint::newest(files_)) {
  if (checkpoint_ || path_exists(files_.model())) {
    take_up_earlier_run(inputs.config);
  } else {
    require_replaceable(files_.metrics(), is_metrics_file, "a run's metrics", "--out");
    require_replaceable(files_.summary(), is_run_summary, "a run's summary", "--out");
  }
  if (inputs.data.tokenizer && !finished_summary_) refuse_other_tokenizer(*inputs.data.tokenizer);
}

Provenance RunFolder::provenance(int64_t step) const {
  Provenance provenance = provenance_;
  provenance.step = step;
  return provenance;
}

void RunFolder::take_up_earlier_run(const Config& config) {
  const std::string& path = files_.folder;
  const std::optional<Provenance> earlier =
      checkpoint_ ? checkpoint_->notes().provenance : Provenance::of_file(files_.model());
  if (!earlier || (!checkpoint_ && !(path_exists(files_.config()) && files_.holds_run()))) {
    fail_input("{} holds a model that is damaged or not this run's; pick another --out", path);
  }
  const Config before =
      checkpoint_
          ? checkpoint_->notes().config
          : config_from_toml(read_text_file(files_.config(), kMostConfigBytes), files_.config());
  refuse_conflicts(before, config);
  refuse_other_origin(*earlier);

  const JsonView summary = read_summary(files_);
  if (checkpoint_) earlier_seconds_ = checkpoint_->notes().total_seconds;
  earlier_seconds_ = std::max(earlier_seconds_, summary["total_seconds"].number().value_or(0));

  const bool same_budget = before.train.last_step() == config.train.last_step() &&
                           before.train.seconds == config.train.seconds;
  if (!checkpoint_ && !same_budget) {
    fail_input(
        "{0} has finished and kept no checkpoint to go on from; start a new run with "
        "--init {0}",
        path);
  }
  if (Provenance::of_file(files_.model()) && same_budget && summary["status"].text() == "done") {
    finished_summary_ = summary;
  } else if (!checkpoint_ && provenance_.init_hash != earlier->init_hash) {
    fail_input(
        "{} kept no checkpoint, and training it again needs --init {}; or pick another --out", path,
        earlier->init);
  }
  provenance_ = *earlier;
}

void RunFolder::refuse_conflicts(const Config& before, const Config& now) const {
  std::string lines;
  for (const std::string& conflict : resume_conflicts(before, now)) lines += "\n  " + conflict;
  if (lines.empty()) return;
  fail_input(
      "{} holds a run with other settings:{}\nGive those settings to resume it, pick "
      "another --out, or start a new run from its weights with --init",
      files_.folder, lines);
}

void RunFolder::refuse_other_origin(const Provenance& before) const {
  if (before.data_hash != provenance_.data_hash) {
    fail_input(
        "{} holds a run on other data (its hash was {}, and is now {}); give that data to resume "
        "it, or pick another --out",
        files_.folder, before.data_hash, provenance_.data_hash);
  }
  if (!provenance_.init.empty() && before.init_hash != provenance_.init_hash) {
    fail_input(
        "{} holds a run that began from {}, not from {}; leave out --init to resume it, or pick "
        "another --out",
        files_.folder, describe_start(before), describe_start(provenance_));
  }
}

// Shards mean nothing without the tokenizer that made them, and it may be the only copy.
void RunFolder::refuse_other_tokenizer(const Tokenizer& tokenizer) const {
  const bool has_one = path_exists(files_.tokenizer());
  if (has_one && read_text_file(files_.tokenizer(), kGiB) == tokenizer.json()) return;
  if (is_data_folder(files_.folder) || (has_one && !path_exists(files_.metrics()))) {
    fail_input(
        "{} holds other data or another tokenizer, which this run's {} would spoil; pick "
        "another --out",
        files_.folder, file_name(files_.tokenizer()));
  }
}

void RunFolder::begin(const Config& config, const Dataset& data) const {
  const std::string text = to_toml(config);
  // Until a launch gets this far, config.toml is the user's. A refused one leaves only a summary.
  const bool begun = path_exists(files_.metrics()) || path_exists(files_.original_config());
  if (!begun && is_regular_file(files_.config())) {
    const std::string theirs = read_file(files_.config(), kMostConfigBytes);
    if (theirs != text) {
      write_file(files_.original_config(), theirs);
      note("your {} is kept as {}", files_.config(), file_name(files_.original_config()));
    }
  }
  remove_file(files_.summary());
  write_file(files_.config(), text);
  if (data.tokenizer) data.tokenizer->save(files_.tokenizer());
}

RunRecorder::RunRecorder(const RunFolder& folder, const Dataset& data, Engine& engine,
                         int64_t steps_done)
    : folder_(&folder),
      data_(&data),
      metrics_(folder.files().metrics(), steps_done),
      checkpoints_(folder.files(), engine, data.tokenizer) {}

void RunRecorder::on_step(Trainer& /*trainer*/, const StepRecord& record) {
  metrics_.append(figures_of(record));
  checkpoints_.check();
}

void RunRecorder::on_evaluation(Trainer& /*trainer*/, const EvaluationRecord& record) {
  metrics_.append(figures_of(record));
}

void RunRecorder::on_trained(Trainer& trainer) {
  save_model(
      folder_->files().model(), trainer.config().model, data_->tokenizer,
      [&](const Parameter& parameter) {
        std::vector<float> values = trainer.engine().read(parameter.in(Region::master));
        require_finite(values, parameter.name, trainer.state().step);
        return values;
      },
      folder_->provenance(trainer.state().step).metadata());
}

void RunRecorder::on_checkpoint(Trainer& trainer, CheckpointReason reason) {
  const PlanRequest& request = trainer.engine().plan().request;
  const CheckpointNotes notes{.config = trainer.config(),
                              .state = trainer.state(),
                              .provenance = folder_->provenance(trainer.state().step),
                              .total_seconds = folder_->earlier_seconds() + trainer.now(),
                              .device = trainer.engine().device().name(),
                              .micro_batch = request.micro_batch,
                              .recompute = name_of(request.recompute.value_or(Recompute::none))};
  // The metrics reach the disk first, so that no checkpoint is ahead of them.
  if (reason == CheckpointReason::periodic) {
    return checkpoints_.write_in_background(notes, [this] { metrics_.sync(); });
  }
  metrics_.sync();
  checkpoints_.write(notes);
}

void RunRecorder::finish() {
  checkpoints_.wait();
  metrics_.sync();
}

}  // namespace stoker
