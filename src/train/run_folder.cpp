#include "train/run_folder.h"

#include <algorithm>

#include "config/settings.h"
#include "core/arithmetic.h"
#include "core/build_id.h"
#include "core/error.h"
#include "core/log.h"
#include "model/captured.h"
#include "model/model_hash.h"
#include "optim/grouping_hash.h"
#include "report/plan_report.h"
#include "train/earlier_run.h"

namespace stoker {
namespace {

// Absent when there is none that can be read.
JsonView read_summary(const RunFiles& files) {
  try {
    return JsonView::parse(read_file(files.summary(), kMiB), files.summary());
  } catch (const InputError&) {
    return {};
  }
}

Provenance provenance_of(const RunInputs& inputs) {
  Provenance provenance{.data_hash = inputs.data.hash,
                        .model_hash = model_hash(inputs.config.model),
                        .grouping_hash = grouping_hash(inputs.config.optim, inputs.config.model)};
  if (inputs.init) {
    provenance.init = inputs.init_path;
    provenance.init_hash = inputs.init->weights_hash(inputs.config.model);
  }
  if (inputs.branch) provenance.branch_step = inputs.branch->notes().state.step;
  return provenance;
}

const char* start_flag(const Provenance& provenance) {
  return provenance.branch_step > 0 ? "--from" : "--init";
}

std::string describe_start(const Provenance& provenance) {
  if (provenance.init.empty()) return "random weights";
  return fmt::format("{} (by {}; weights' hash {})", provenance.init, start_flag(provenance),
                     provenance.init_hash);
}

bool has_sound_model(const RunFiles& files) {
  return Provenance::of_file(files.model()) &&
         metadata_seal_is_intact(MappedFile(files.model()).bytes());
}

// A resume may leave out --init, and must not then start again from random weights.
void refuse_lost_start(const RunFiles& files) {
  const JsonView summary = read_summary(files);
  const std::optional<std::string> init = summary["init"].text();
  if (!init || summary["num_steps"].integer() <= 0) return;
  fail_input(
      "{} has no checkpoint left, and it began from {}; name that model again to start again from "
      "it, or add --force to start from random weights",
      files.folder, *init);
}

[[noreturn]] void refuse_model(const RunFiles& files) {
  fail_input("{} holds a model that is damaged or not this run's; pick another --out",
             files.folder);
}

[[noreturn]] void refuse_other_module(const std::string& run, const std::string& its_model,
                                      const ModelConfig& now) {
  fail_input(
      "{} holds a run of another model:{}\nUndo the change to resume it, add --force to replace "
      "it, "
      "or pick another --out",
      run, describe_changes(load_model(its_model).config.value(), now));
}

}  // namespace

RunFolder::RunFolder(const std::string& path, const RunInputs& inputs)
    : files_{path},
      provenance_(provenance_of(inputs)),
      given_(inputs.given.toml()),
      held_(path),
      forced_(inputs.force),
      checkpoint_(forced_ ? std::nullopt : Checkpoint::newest(files_)) {
  resumes_ = checkpoint_.has_value();
  if (inputs.branch) earlier_seconds_ = inputs.branch->notes().total_seconds;
  const bool has_model = path_exists(files_.model());
  if (!forced_ && (resumes_ || has_model)) {
    take_up_earlier_run(inputs.config);
  } else {
    if (has_model && !files_.holds_run()) refuse_model(files_);
    if (!forced_ && !inputs.init) refuse_lost_start(files_);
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

Config RunFolder::written_config() const {
  return config_from_toml(read_text_file(files_.config(), kMostConfigBytes), files_.config());
}

void RunFolder::take_up_earlier_run(const Config& config) {
  const std::string& path = files_.folder;
  const std::optional<Provenance> earlier =
      checkpoint_ ? checkpoint_->notes().provenance : Provenance::of_file(files_.model());
  if (!earlier || (!checkpoint_ && !(path_exists(files_.config()) && files_.holds_run()))) {
    refuse_model(files_);
  }
  const Config before = checkpoint_ ? checkpoint_->notes().config : written_config();
  refuse_conflicts(before, config);
  if (config.model.captured && earlier->model_hash != provenance_.model_hash) {
    refuse_other_module(path, checkpoint_ ? checkpoint_->path() : files_.model(), config.model);
  }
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
  if (same_budget && summary["status"].text() == "done" && has_sound_model(files_)) {
    finished_summary_ = summary;
  } else if (!checkpoint_ && provenance_.init_hash != earlier->init_hash) {
    fail_input(
        "{} kept no checkpoint, and training it again needs {} {} and --force; or pick another "
        "--out",
        path, start_flag(*earlier), earlier->init);
  }
  const std::string own_hash = provenance_.model_hash;  // the earlier files may have none
  provenance_ = *earlier;
  provenance_.model_hash = own_hash;
}

void RunFolder::explain_finished(const RunInputs& inputs) const {
  note(
      "{} has finished already. Nothing was trained now: this result is that of an earlier "
      "launch. To train again, add --force or pick another --out",
      files_.folder);
  if (finished_summary_["build"].text() != build_id()) {
    note("warning: another build of stoker gave that result, so it does not test this one's code");
  }
  if (!path_exists(files_.config())) return;
  for (const Change& change : changes(written_config(), inputs.config)) {
    if (!inputs.given.has(change.key)) continue;
    note("warning: that result is of {} = {}, not {}", change.key, change.before, change.now);
  }
}

void RunFolder::refuse_conflicts(const Config& before, const Config& now) const {
  std::string lines;
  for (const std::string& conflict : resume_conflicts(before, now)) lines += "\n  " + conflict;
  if (lines.empty()) return;
  fail_input(
      "{0} holds a run with other settings:{1}\nGive those settings to resume it, or add "
      "--force to replace it. To go on with the new ones, pick another --out and add --from {0}",
      files_.folder, lines);
}

void RunFolder::refuse_other_origin(const Provenance& before) const {
  if (before.data_hash != provenance_.data_hash) {
    fail_input(
        "{} holds a run on other data (its hash was {}, and is now {}); give that data to resume "
        "it, or pick another --out",
        files_.folder, before.data_hash, provenance_.data_hash);
  }
  if (!before.model_hash.empty() && before.model_hash != provenance_.model_hash) {
    fail_input(
        "{} holds a run of another model: its settings are the same, but the model's code has "
        "changed (its hash was {}, and is now {}); resume it with the program that began it, add "
        "--force to replace it, or pick another --out",
        files_.folder, before.model_hash, provenance_.model_hash);
  }
  if (before.grouping_hash != provenance_.grouping_hash) {
    fail_input(
        "{} holds a run with the same settings, but the optimizer's code has changed; resume it "
        "with the program that began it, add --force to replace it, or pick another --out",
        files_.folder);
  }
  if (!provenance_.init.empty() && (before.init_hash != provenance_.init_hash ||
                                    before.branch_step != provenance_.branch_step)) {
    fail_input(
        "{} holds a run that began from {}, not from {}; leave out {} to resume it, or pick "
        "another --out",
        files_.folder, describe_start(before), describe_start(provenance_),
        start_flag(provenance_));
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
  held_.require_in_place();
  if (!resumes_) set_earlier_run_aside(files_, forced_ ? OldWeights::discard : OldWeights::keep);
  if (!resumes_ && path_exists(files_.metrics())) write_file(files_.metrics(), "");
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
                              .recompute = name_of(request.recompute.value_or(Recompute::none)),
                              .build = build_id(),
                              .given = folder_->given()};
  if (reason == CheckpointReason::before_warmdown) {
    return checkpoints_.write_as(folder_->files().before_warmdown(), notes);
  }
  // The metrics reach the disk first, so that no checkpoint is ahead of them.
  if (reason == CheckpointReason::periodic) {
    return checkpoints_.write_in_background(notes, [this] {
      metrics_.sync();
      folder_->held().require_in_place();
    });
  }
  metrics_.sync();
  checkpoints_.write(notes);
}

void RunRecorder::finish() {
  checkpoints_.wait();
  metrics_.sync();
}

}  // namespace stoker
