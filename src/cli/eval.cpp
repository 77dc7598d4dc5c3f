#include <cstdio>
#include <memory>

#include "cli/commands.h"
#include "core/error.h"
#include "infer/scoring.h"

namespace stoker::cli {
namespace {

struct EvalArguments {
  std::string model, data, hellaswag, core;
  std::vector<std::string> settings;
  bool json = false;
};

int eval(const EvalArguments& arguments) {
  if (arguments.data.empty() && arguments.hellaswag.empty() && arguments.core.empty()) {
    fail_input("say what to score the model on, with --data or --hellaswag, or with --core");
  }
  const Settings settings = scoring_settings(arguments.model, arguments.settings);
  const Figures figures = score(load_model(arguments.model), settings, arguments.data,
                                arguments.hellaswag, arguments.core);
  std::fputs((arguments.json ? figures.json().line() + "\n" : figures.lines()).c_str(), stdout);
  return 0;
}

}  // namespace

void add_eval(Command root) {
  const auto arguments = std::make_shared<EvalArguments>();
  Command command = root.subcommand("eval", "Score a model on held-out data, HellaSwag or CORE");
  command.option("model", arguments->model, kModelHelp, Need::required);
  command.option("settings", arguments->settings,
                 "Such as train.device=cpu, train.micro_batch=8 or eval.tokens=0");
  command.option("--data", arguments->data, "A data folder or text; its validation part is scored");
  command.option("--hellaswag", arguments->hellaswag, "Questions in JSON Lines or llm.c's .bin");
  command.option("--core", arguments->core, "nanochat's evaluation bundle: its folder or zip file");
  command.flag("--json", arguments->json, "Print one JSON object");
  command.on_run([arguments] { return eval(*arguments); });
}

}  // namespace stoker::cli
