#include "train/job.h"

#include "config/keys.h"
#include "core/arithmetic.h"
#include "core/build_id.h"
#include "core/error.h"
#include "core/log.h"
#include "data/conversation_rows.h"
#include "infer/core_score.h"
#include "infer/evaluate.h"
#include "infer/multiple_choice.h"
#include "model/captured.h"
#include "report/plan_report.h"
#include "report/rate_warnings.h"
#include "report/scaling.h"
#include "report/summary.h"
#include "report/tensorboard.h"
#include "report/wandb.h"
#include "train/follower.h"
#include "train/run_folder.h"

namespace stoker {
namespace {

// Both choices change the order of additions, and free memory may differ from launch to launch.
Config with_choices_pinned(Config config, const CheckpointNotes& earlier) {
  note(
      "train.deterministic keeps this run's micro-batch ({}) and recomputation ({}), unless "
      "train.micro_batch and train.recompute are set",
      earlier.micro_batch, earlier.recompute);
  if (config.train.micro_batch == 0) config.train.micro_batch = earlier.micro_batch;
  if (config.train.recompute == RecomputeChoice::automatic) {
    const std::vector<Key> keys = keys_of(config);
    find_key(keys, "train.recompute").set(earlier.recompute);
  }
  return config;
}

// A preset's defaults never move more of a run to FP8 than it began with.
Config with_precision_kept(const RunInputs& inputs, const std::optional<Checkpoint>& checkpoint) {
  Config config = inputs.config;
  if (!checkpoint) return config;
  const TrainConfig& before = checkpoint->notes().config.train;
  TrainConfig& now = config.train;
  if (!inputs.given.has("train.fp8_head")) now.fp8_head = now.fp8_head && before.fp8_head;
  const bool allowed_fp8 =
      before.precision == Precision::fp8 || before.precision == Precision::fastest;
  if (!inputs.given.has("train.precision") && !allowed_fp8) now.precision = Precision::automatic;
  return config;
}

void warn_if_bits_may_differ(const Config& config, const Runtime& runtime,
                             const std::optional<Checkpoint>& checkpoint) {
  if (config.train.seconds > 0) {
    note(
        "warning: under a budget in seconds the rates follow the clock, so two runs will differ; "
        "train.deterministic needs train.steps or train.tokens");
  }
  if (checkpoint && (checkpoint->notes().device != runtime.device().name() ||
                     checkpoint->notes().micro_batch != runtime.plan().request.micro_batch)) {
    note("warning: the run began on {} at micro-batch {}, so its last bits may now differ",
         checkpoint->notes().device, checkpoint->notes().micro_batch);
  }
}

// A branch reads other data from its first row, and the same data from where its parent stood.
RunState branch_off(const RunInputs& inputs, Engine& engine) {
  const CheckpointNotes& parent = inputs.branch->notes();
  RunState state = parent.state;
  const bool same_data = parent.provenance.data_hash == inputs.data.hash;
  note("branching after step {}, from {}, on {} data", state.step, inputs.branch->path(),
       same_data ? "the same" : "other");
  for (const Change& change : changes(parent.config, inputs.config)) note("  {}", change.text());
  inputs.branch->restore(engine);
  if (same_data) return state;
  state.steps_on_other_data = state.step;
  state.tokens_short_on_other_data = state.tokens_short;
  state.recent_losses.clear();  // the new data's would all look like spikes
  state.recent_grad_norms.clear();
  return state;
}

// Returns how far those weights have come.
RunState load_weights(const RunInputs& inputs, const std::optional<Checkpoint>& checkpoint,
                      Engine& engine) {
  if (checkpoint) {
    note("resuming after step {}, from {}", checkpoint->notes().state.step, checkpoint->path());
    if (checkpoint->notes().build != build_id()) note("another build of stoker took those steps");
    checkpoint->restore(engine);
    return checkpoint->notes().state;
  }
  if (inputs.branch) return branch_off(inputs, engine);
  if (inputs.init) {
    install_weights(engine, *inputs.init);
  } else if (const auto& captured = inputs.config.model.captured) {
    for (const Parameter& parameter : engine.plan().weights.parameters.list()) {
      engine.write(parameter.in(Region::master), captured->start(parameter));
    }
  } else {
    engine.initialize(inputs.config.train.seed);
  }
  return {};
}

void describe_data(const Config& config, const Dataset& data, int64_t steps) {
  const auto tokens = static_cast<double>(data.train.tokens.size());
  const double budget = static_cast<double>(steps) * static_cast<double>(config.train.batch_tokens);
  note("data     {} tokens to train on and {} to validate on{}", with_prefix(tokens),
       data.val.tokens.empty() ? "none" : with_prefix(static_cast<double>(data.val.tokens.size())),
       budget > 0 && config.train.batch_doublings == 0 && !data.train.mixture &&
               !data.has_conversations()
           ? fmt::format("; {} steps make {:.3g} epochs", steps, budget / tokens)
           : "");
  const int64_t length = config.train.sequence_length;
  const int64_t rows = static_cast<int64_t>(budget) / length;
  if (data.train.mixture) note("mixture  {}", describe(*data.train.mixture, length, rows));
  describe_conversations(data.train, "training", length, rows);
  describe_conversations(data.val, "validation", length);
}

Ending launch(const TrainJob& job, RunFolder& folder, Summary& summary,
              std::optional<WandbLog>& wandb) {
  const Dataset& data = job.inputs.data;
  std::optional<Checkpoint> checkpoint = folder.take_checkpoint();
  const Config config = with_precision_kept(job.inputs, checkpoint);
  const bool pinned = checkpoint && config.train.deterministic;
  Config planned = pinned ? with_choices_pinned(config, checkpoint->notes()) : config;
  if (checkpoint) planned.train.fastest = checkpoint->fastest_on_resume(config.train);
  brief_followers(job, planned, checkpoint || job.inputs.branch);
  Runtime runtime(planned, Purpose::training, *job.ranks, data.has_conversations());
  summary.describe(runtime);
  log_line(plan_overview(runtime.plan(), runtime.target(), runtime.device().name()) +
           ranks_overview(runtime.plan(), std::nullopt));
  if (config.train.deterministic) warn_if_bits_may_differ(config, runtime, checkpoint);

  TrainerInputs inputs = dataset_inputs(config, data, runtime);
  add_questions(job.questions, runtime.engine(), inputs);
  add_core(job.core_tasks, runtime, inputs);
  const RunState state =
      share_start(runtime.engine(), load_weights(job.inputs, checkpoint, runtime.engine()));
  checkpoint.reset();
  describe_data(config, data, config.train.last_step() - state.steps_on_other_data);

  folder.begin(config, data);
  RunRecorder recorder(folder, data, runtime.engine(), state.step);
  inputs.interrupted = job.interrupted;
  inputs.clock = job.clock;
  RateWarnings rate_warnings;
  inputs.observers = {&folder.held(), &summary, &recorder, &rate_warnings};
  if (config.train.wandb) wandb.emplace(folder.files(), state.step);
  TensorBoardLog tensorboard(folder.files().tensorboard_folder());
  if (config.train.tensorboard) inputs.observers.push_back(&tensorboard);
  inputs.observers.insert(inputs.observers.end(), job.observers.begin(), job.observers.end());
  const Ending ending = Trainer(config, runtime.engine(), inputs, state).run();
  recorder.finish();
  summary.measure_memory(runtime);
  summary.describe_ranks(compare_ranks(runtime.engine()));
  return ending;
}

}  // namespace

void TrainJob::read_questions(const std::string& path) {
  if (inputs.data.val.tokens.empty()) {
    fail_input("--hellaswag is scored at each validation, and --data has no *val*.bin shard");
  }
  questions = load_questions(path, inputs.data.tokenizer, inputs.config.model.vocab);
  check_questions_fit(questions, inputs.config.train.sequence_length);
}

void TrainJob::read_core(const std::string& path) {
  if (inputs.data.val.tokens.empty()) {
    fail_input("--core is scored along with a validation, and --data has no *val*.bin shard");
  }
  const Config& config = inputs.config;
  core_tasks =
      load_core_tasks(path, inputs.data.tokenizer, config.model.vocab, config.eval.core_questions);
  check_core_fits(core_tasks, config.model);
}

TrainerInputs dataset_inputs(const Config& config, const Dataset& data, Runtime& runtime) {
  const int64_t length = config.train.sequence_length;
  const RunPlan& plan = runtime.plan();
  if (data.has_conversations() && !plan.request.conversations) {
    fail_input("the data holds conversations; make its Runtime with `conversations` set");
  }
  TrainerInputs inputs{.peaks = runtime.peaks()};
  // Where a batch is cut into smaller steps, a rank's rows may lie anywhere in it.
  const bool reads_all = !plan.earlier.empty();
  inputs.batches =
      [loader = Loader(data.train, length, config.data.order, config.train.seed),
       count = config.train.step_sequences(),
       first = reads_all ? 0 : plan.first_pass_of(plan.request.rank) * plan.request.micro_batch,
       own = reads_all ? plan.request.step_sequences
                       : plan.passes_per_step() * plan.request.micro_batch,
       length](int64_t steps_done, std::span<int32_t> rows) {
        for (int64_t row = first; row < first + own; ++row) {
          loader.read_row(steps_done * count + row, rows.subspan(row * (length + 1)));
        }
      };
  if (data.val.tokens.empty()) return inputs;
  inputs.evaluate = [&data, &runtime, most = config.eval.tokens](const auto& interrupted) {
    return evaluate(runtime.engine(), data.val, data.token_bytes, most, interrupted);
  };
  return inputs;
}

void add_questions(std::span<const Question> questions, Engine& engine, TrainerInputs& inputs) {
  if (questions.empty()) return;
  inputs.evaluate = [questions, &engine, validate = inputs.evaluate](const auto& interrupted) {
    std::optional<Evaluation> result = validate(interrupted);
    if (!result) return result;
    const auto scores = score_questions(engine, questions, interrupted);
    if (scores) result->hellaswag = scores->accuracy();
    return scores ? result : std::nullopt;
  };
}

void add_core(std::span<const CoreTask> tasks, Runtime& runtime, TrainerInputs& inputs) {
  if (tasks.empty()) return;
  inputs.score_core = [tasks, &runtime](const auto& interrupted) {
    return score_core(runtime.engine(), runtime.target(), tasks, interrupted);
  };
}

RunResult run_job(const TrainJob& job) {
  if (job.inputs.data.train.tokens.empty()) {
    fail_input("--data has no tokens to train on; a data folder needs *train*.bin shards");
  }
  if (!job.ranks->leads()) return follow(job);
  RunFolder folder(job.folder, job.inputs);
  if (folder.finished_summary()) {
    brief_followers(job, std::nullopt, false);
    folder.explain_finished(job.inputs);
    if (!job.core_tasks.empty() && !folder.finished_summary()["core"]) {
      note("warning: that launch had no --core; score its model with `stoker eval {} --core`",
           job.folder);
    }
    return {Ending::done, closing_figures(folder.finished_summary()),
            read_file(folder.files().summary(), kMiB), true};
  }

  Summary summary(job.inputs.config, folder.provenance());
  std::optional<WandbLog> wandb;
  const auto write_summary = [&](const char* status, const std::string& error) {
    summary.end(folder.earlier_seconds() + job.clock());
    std::string json = summary.json(status, error);
    folder.held().require_in_place();
    write_file(folder.files().summary(), json);
    if (wandb) wandb->finish();
    return json;
  };
  try {
    const Ending ending = launch(job, folder, summary, wandb);
    std::string json = write_summary(ending == Ending::done ? "done" : "stopped", "");
    return {ending, summary.figures(), std::move(json)};
  } catch (const std::exception& failure) {
    // A launch that never began leaves an earlier one's summary as it is.
    try {
      if (!path_exists(folder.files().summary())) write_summary("failed", failure.what());
    } catch (const RunError& error) {
      if (error.what() != std::string_view(failure.what())) note("warning: {}", error.what());
    }
    throw;
  }
}

}  // namespace stoker
