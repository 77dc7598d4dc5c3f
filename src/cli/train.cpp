#include <cstdio>
#include <memory>

#include "cli/commands.h"
#include "core/error.h"
#include "core/json.h"
#include "core/log.h"
#include "ranks/launch.h"
#include "report/console.h"
#include "report/trace.h"
#include "train/job.h"
#include "train/signals.h"

namespace stoker::cli {
namespace {

struct TrainArguments {
  std::vector<std::string> settings;
  std::string data, out, init, from, trace, hellaswag, core;
  bool keep_recipe = false, force = false, json = false;
  std::optional<int64_t> stop_at;
  int64_t gpus = 1;
  std::optional<int64_t> hosts, host;
  std::string rendezvous;
};

class StopAtStep : public Observer {
 public:
  explicit StopAtStep(int64_t step) : step_(step) {}
  void on_start(Trainer& trainer) override { check(trainer); }
  void on_step(Trainer& trainer, const StepRecord& /*record*/) override { check(trainer); }

 private:
  void check(Trainer& trainer) const {
    if (trainer.state().step >= step_) trainer.stop();
  }

  int64_t step_;
};

RunResult run_or_say_fail(const TrainJob& job, bool json) {
  try {
    return run_job(job);
  } catch (const RunError& error) {
    const JsonObject failure = JsonObject().add("status", "failed").add("error", error.what());
    // FAIL is what autoresearch's tools look for.
    if (job.ranks->leads()) std::puts(json ? failure.line().c_str() : "FAIL");
    throw;
  }
}

std::string json_line(const RunResult& result) {
  auto summary = nlohmann::ordered_json::parse(result.summary);
  summary["earlier_result"] = result.earlier;
  return summary.dump();
}

Placement placement_of(const TrainArguments& arguments) {
  Placement place = placement_from_environment();
  if (arguments.hosts || arguments.host) {
    if (!arguments.hosts || !arguments.host || arguments.rendezvous.empty()) {
      fail_input("--hosts, --host and --rendezvous go together; give all three on every host");
    }
    place = {.rank = *arguments.host, .count = *arguments.hosts};
  }
  if (!arguments.rendezvous.empty()) {
    place.meeting = Placement::Meeting::tcp;
    place.address = Address::parse(arguments.rendezvous);
  }
  return place;
}

int train_as_rank(const TrainArguments& arguments, const Settings& settings, Ranks& ranks) {
  Console console;
  TraceWriter trace(arguments.trace);
  StopAtStep stop_at(arguments.stop_at.value_or(0));
  const StartOptions start{inherit_by(arguments.init, arguments.from, arguments.keep_recipe),
                           arguments.force, std::nullopt, ranks.count()};
  const std::string& model = arguments.from.empty() ? arguments.init : arguments.from;
  TrainJob job{.inputs = open_inputs(settings, arguments.data, model, arguments.out, start),
               .folder = arguments.out,
               .observers = {&console},
               .interrupted = [] { return stop_signal() != 0; },
               .ranks = &ranks};
  if (!arguments.hellaswag.empty()) job.read_questions(arguments.hellaswag);
  if (!arguments.core.empty()) job.read_core(arguments.core);
  if (!arguments.trace.empty()) job.observers.push_back(&trace);
  if (arguments.stop_at) job.observers.push_back(&stop_at);

  catch_stop_signals();
  const RunResult result = run_or_say_fail(job, arguments.json);
  const auto signal = static_cast<int>(ranks.most(stop_signal()));
  const int status = result.ending == Ending::stopped && signal != 0 ? 128 + signal : 0;
  if (!ranks.leads()) return status;
  if (result.ending == Ending::stopped) {
    const char* how_to_resume = arguments.force
                                    ? "it is saved, and the same command without --force resumes it"
                                    : "it is saved, and the same command resumes it";
    note("stopped after step {}; {}", result.figures.find("num_steps").value_or(0),
         job.inputs.config.checkpoint.keep > 0 ? how_to_resume
                                               : "checkpoint.keep is 0, so it is not saved");
  }
  const std::string text =
      arguments.json ? json_line(result) + "\n" : "---\n" + result.figures.lines();
  std::fputs(text.c_str(), stdout);
  return status;
}

int train(const TrainArguments& arguments) {
  if (arguments.data.empty() || arguments.out.empty()) fail_input("--data and --out need a path");
  const Settings settings = Settings::from_arguments(arguments.settings);
  return run_as_ranks(placement_of(arguments), arguments.gpus,
                      [&](Ranks& ranks) { return train_as_rank(arguments, settings, ranks); });
}

}  // namespace

void add_train(Command root) {
  const auto arguments = std::make_shared<TrainArguments>();
  Command command = root.subcommand("train", "Train a model, or resume the run in --out");
  command.option("settings", arguments->settings, kSettingsHelp);
  command.option("--data", arguments->data, "A data folder, or text to prepare first",
                 Need::required);
  command.option("--out", arguments->out, "The run's folder", Need::required);
  command.option("--init", arguments->init, "A model whose weights the run starts from");
  command.flag("--keep-recipe", arguments->keep_recipe,
               "With --init RUN, start from that run's settings and not a preset's");
  command.option("--from", arguments->from,
                 "A run or checkpoint to go on from, with its optimizer's state and settings");
  command.flag("--force", arguments->force,
               "Start again if --out holds a run, deleting its weights");
  command.flag("--json", arguments->json, "Print the summary as one JSON object");
  command.option("--hellaswag", arguments->hellaswag, "Questions to score at each validation");
  command.option("--core", arguments->core, "nanochat's evaluation bundle, to score CORE on");
  command.option("--stop-at", arguments->stop_at, "Save and stop after this step");
  command.option("--trace", arguments->trace, "Write three steps to this file as a Chrome trace");
  command.option("--gpus", arguments->gpus, "Train on this many of this host's GPUs");
  command.option("--hosts", arguments->hosts, "How many hosts train together, without a launcher");
  command.option("--host", arguments->host, "Which of them this is, from 0");
  command.option("--rendezvous", arguments->rendezvous, "HOST:PORT, where the first host listens");
  command.on_run([arguments] { return train(*arguments); });
}

}  // namespace stoker::cli
