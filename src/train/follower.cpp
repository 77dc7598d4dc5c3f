#include "train/follower.h"

#include "config/settings.h"
#include "core/error.h"
#include "core/log.h"
#include "model/model_hash.h"
#include "optim/grouping_hash.h"
#include "report/scaling.h"

namespace stoker {
namespace {

struct Briefing {
  std::string config;  // empty: there is nothing to train
  bool resumes = false;
};

Briefing exchange_briefing(const TrainJob& job, const Briefing& leaders) {
  Ranks& ranks = *job.ranks;
  require_same_inputs(ranks, job.inputs.config, job.inputs.data, job.questions);
  std::string sizes;
  for (const CoreTask& task : job.core_tasks) sizes += fmt::format("{} ", task.questions.size());
  if (!ranks.all_equal(sizes))
    fail_input("the ranks have different CORE tasks; give all the same --core");
  return {ranks.leaders(leaders.config), ranks.leaders(leaders.resumes)};
}

// Hands this rank's moments over as the leader writes them.
class CheckpointHelper : public Observer {
 public:
  void on_checkpoint(Trainer& trainer, CheckpointReason /*reason*/) override {
    Engine& engine = trainer.engine();
    for (const StateTensor& tensor : engine.state()) engine.assemble(tensor);
    engine.device().synchronize();
  }
};

}  // namespace

void require_same_inputs(Ranks& ranks, Config config, const Dataset& data,
                         std::span<const Question> questions) {
  if (!ranks.all_equal(fmt::format("{} {}", data.hash, questions.size()))) {
    fail_input("the ranks read different data; give every host the same files");
  }
  config.train.device.clear();
  if (!ranks.all_equal(to_toml(config))) {
    fail_input("the ranks have different settings; give all the same, apart from train.device");
  }
  if (!ranks.all_equal(model_hash(config.model) + grouping_hash(config.optim, config.model))) {
    fail_input("the ranks have different model or optimizer code; give all the same program");
  }
}

void brief_followers(const TrainJob& job, const std::optional<Config>& config, bool resumes) {
  if (job.ranks->count() > 1) exchange_briefing(job, {config ? to_toml(*config) : "", resumes});
}

RunState share_start(Engine& engine, const RunState& leaders_state) {
  engine.copy_leaders_state();
  Ranks& ranks = engine.ranks();
  return {ranks.leaders(leaders_state.step),
          ranks.leaders(leaders_state.skipped_steps),
          ranks.leaders(leaders_state.training_seconds),
          ranks.leaders(leaders_state.recent_losses),
          ranks.leaders(leaders_state.recent_grad_norms),
          ranks.leaders(leaders_state.steps_on_other_data),
          ranks.leaders(leaders_state.tokens_short),
          ranks.leaders(leaders_state.tokens_short_on_other_data),
          ranks.leaders(leaders_state.averaged_steps)};
}

JsonObject compare_ranks(Engine& engine) {
  if (engine.exchange() == nullptr) return {};
  const bool agree = engine.exchange()->weights_agree();
  if (!agree) {
    note(
        "warning: the ranks' weights drifted apart, and rank 0's were saved; train.zero=1 "
        "rules that out");
  }
  const int64_t state_bytes = engine.plan().optimizer.size * size_of(DType::f32);
  JsonObject facts;
  add_rank_facts(engine.plan(), std::nullopt, facts);
  return facts.add("weights_agree", agree)
      .add("optimizer_bytes_by_rank", engine.ranks().gather(std::vector{state_bytes}));
}

RunResult follow(const TrainJob& job) {
  const QuietLog quiet;
  const Briefing briefing = exchange_briefing(job, {});
  if (briefing.config.empty()) return {};
  Config config = config_from_toml(briefing.config, "rank 0's settings");
  config.train.device = job.inputs.config.train.device;
  config.model.definition = job.inputs.config.model.definition;
  config.model.captured = job.inputs.config.model.captured;
  config.optim.grouping = job.inputs.config.optim.grouping;

  Runtime runtime(config, Purpose::training, *job.ranks, job.inputs.data.has_conversations());
  Engine& engine = runtime.engine();
  if (briefing.resumes) {
    for (const StateTensor& tensor : engine.state()) engine.distribute(tensor);
  }
  const RunState state = share_start(engine, {});

  CheckpointHelper helper;
  TrainerInputs inputs = dataset_inputs(config, job.inputs.data, runtime);
  add_questions(job.questions, engine, inputs);
  add_core(job.core_tasks, runtime, inputs);
  inputs.interrupted = job.interrupted;
  inputs.observers = {&helper};
  const Ending ending = Trainer(config, engine, inputs, state).run();
  compare_ranks(engine);
  return {ending};
}

}  // namespace stoker
