#include "llmc/run.h"

#include <algorithm>
#include <cstdio>

#include "config/settings.h"
#include "core/error.h"
#include "core/log.h"
#include "formats/llmc/tokenizer_file.h"
#include "infer/multiple_choice.h"
#include "llmc/checkpoints.h"
#include "llmc/reporter.h"
#include "llmc/several_ranks.h"
#include "ranks/launch.h"
#include "report/plan_report.h"
#include "report/scaling.h"
#include "train/follower.h"
#include "train/held_folder.h"
#include "train/job.h"
#include "train/signals.h"

namespace stoker::llmc {
namespace {

constexpr const char* kHellaSwagPath = "dev/data/hellaswag/hellaswag_val.bin";

// Where the weights come from: a checkpoint, else a model file, else the seed.
struct Start {
  ModelConfig model;
  std::optional<Checkpoint> checkpoint;
  std::optional<StoredModel> stored;
};

Start find_start(const Flags& flags) {
  if (flags.resume != 0) {
    if (auto checkpoint = newest_checkpoint(flags.folder)) {
      return {checkpoint->weights.shape(), checkpoint};
    }
  } else if (!flags.folder.empty()) {
    warn_of_earlier_checkpoints(flags.folder);
  }
  if (const auto described = described_model(flags.model)) return {*described};
  const StoredModel stored = stoker::load_model(flags.model);
  return {stored.shape(), std::nullopt, stored};
}

// The other ranks take the model from the leader, and later its weights.
Start agree_on_start(const Flags& flags, Ranks& ranks) {
  Start start = ranks.leads() ? find_start(flags) : Start{};
  const std::string model = ranks.leaders(to_toml(start.model));
  if (!ranks.leads()) start.model = config_from_toml(model, "rank 0's model").model;
  return start;
}

RunState load_weights(const Start& start, const Config& config, Engine& engine) {
  const bool resumes = engine.ranks().leaders(start.checkpoint.has_value());
  if (!engine.ranks().leads()) {
    if (resumes) restore(std::nullopt, engine);
    return {};
  }
  if (start.checkpoint) {
    note("resuming after step {}, from {}", start.checkpoint->step,
         start.checkpoint->weights.source);
    restore(start.checkpoint, engine);
    return {.step = start.checkpoint->step};
  }
  if (start.stored) {
    install_weights(engine, *start.stored);
  } else {
    engine.initialize(config.train.seed);
  }
  return {};
}

// A resumed run needs its first model for nothing else, so that may be gone or damaged.
std::optional<Tokenizer> first_models_tokenizer(const Flags& flags, const Start& start) {
  if (start.stored) return start.stored->tokenizer;
  if (!start.checkpoint || !path_exists(flags.model)) return std::nullopt;
  try {
    return stoker::load_model(flags.model).tokenizer;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::optional<Tokenizer> tokenizer_for(const Flags& flags, const Start& start) {
  if (flags.sample_every == 0) return std::nullopt;
  if (auto tokenizer = first_models_tokenizer(flags, start)) return tokenizer;
  if (path_exists(kTokenizerFile)) return load_tokenizer(kTokenizerFile);
  note("there is no {} here, so samples are printed as token ids", kTokenizerFile);
  return std::nullopt;
}

std::vector<Question> questions_for(const Flags& flags, const Config& config) {
  if (flags.hellaswag == 0) return {};
  if (!path_exists(kHellaSwagPath)) {
    note("there is no {}, so HellaSwag is skipped", kHellaSwagPath);
    return {};
  }
  std::vector<Question> questions =
      load_questions(kHellaSwagPath, std::nullopt, config.model.vocab);
  check_questions_fit(questions, config.train.sequence_length);
  return questions;
}

// Every pass of every step reads the first one's rows.
void repeat_first_pass(const Config& config, const Split& split, TrainerInputs& inputs) {
  const int64_t length = config.train.sequence_length;
  inputs.batches = [loader = Loader(split, length, RowOrder::sequential), length,
                    pass_rows = config.train.micro_batch](int64_t, std::span<int32_t> rows) {
    for (int64_t row = 0; row * (length + 1) < std::ssize(rows); ++row) {
      loader.read_row(row % pass_rows, rows.subspan(row * (length + 1)));
    }
  };
}

int train(Flags flags, Ranks& ranks) {
  flags.ranks = ranks.count();
  std::optional<QuietLog> quiet;
  if (!ranks.leads()) quiet.emplace();
  std::optional<HeldFolder> folder;
  if (ranks.leads() && !flags.folder.empty()) folder.emplace(flags.folder);

  Dataset data = Dataset::open_shards(flags.overfit != 0 ? flags.val_pattern : flags.train_pattern,
                                      flags.val_pattern);
  if (data.train.tokens.empty() || data.val.tokens.empty()) {
    fail_input("the shards of -i and of -j must both hold tokens");
  }
  Start start = agree_on_start(flags, ranks);
  const Config config = translate(flags, start.model, data.train.tokens.size());
  if (start.checkpoint && config.train.seconds == 0 &&
      start.checkpoint->step > config.train.last_step()) {
    fail_input(
        "{} is from step {}, past this run's {} steps; raise -x to go on from it, or pick another "
        "-o",
        start.checkpoint->weights.source, start.checkpoint->step, config.train.last_step());
  }
  require_gpt2(config.model, flags.model);
  if (config.optim.kind != OptimizerKind::adamw) {
    fail_input(
        "llm.c's checkpoints hold only AdamW's state; use `stoker train` for optim.kind=muon");
  }
  data.limit_ids(config.model.vocab);
  std::optional<Tokenizer> tokenizer = tokenizer_for(flags, start);
  std::vector<Question> questions = questions_for(flags, config);
  require_same_inputs(ranks, config, data, questions);

  if (data.has_conversations()) fail_input("the shards hold conversations; use `stoker train`");
  Runtime runtime(config, Purpose::training, ranks);
  log_line(plan_overview(runtime.plan(), runtime.target(), runtime.device().name()) +
           ranks_overview(runtime.plan(), std::nullopt));
  const RunState state =
      share_start(runtime.engine(), load_weights(start, config, runtime.engine()));
  start = {};

  std::optional<Reporter> reporter;
  Helper helper(questions);
  CheckpointFiles checkpoints(flags);
  TrainerInputs inputs = dataset_inputs(config, data, runtime);
  if (flags.overfit != 0) repeat_first_pass(config, data.val, inputs);
  inputs.observers = {&helper};
  if (ranks.leads())
    inputs.observers = {&reporter.emplace(flags, std::move(tokenizer), questions), &checkpoints};
  if (folder) inputs.observers.insert(inputs.observers.begin(), &*folder);
  inputs.interrupted = [] { return stop_signal() != 0; };
  catch_stop_signals();
  Trainer trainer(config, runtime.engine(), inputs, state);
  const Ending ending = trainer.run();
  compare_ranks(runtime.engine());
  if (ending == Ending::stopped) {
    note("stopped after step {}; {}", trainer.state().step,
         config.checkpoint.keep > 0 ? "-y 1 resumes it" : "without -n and -o it is not saved");
    return 128 + static_cast<int>(ranks.most(stop_signal()));
  }
  if (reporter) std::printf("total average iteration time: %f ms\n", reporter->mean_step_ms());
  return 0;
}

}  // namespace

int run(const std::vector<std::string>& arguments) {
  if (std::ranges::count(arguments, "--help") > 0) {
    std::fputs(usage().c_str(), stdout);
    return 0;
  }
  const Flags flags = parse_flags(arguments);
  return run_as_ranks(placement_of(flags), 1, [&](Ranks& ranks) { return train(flags, ranks); });
}

}  // namespace stoker::llmc
