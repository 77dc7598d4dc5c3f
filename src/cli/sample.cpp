#include <cstdio>
#include <memory>

#include "cli/commands.h"
#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "formats/stored_model.h"
#include "infer/sampler.h"

namespace stoker::cli {
namespace {

struct SampleArguments {
  std::string model, prompt;
  std::optional<std::string> tokenizer;
  SampleOptions options;
};

void print_now(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_run("cannot write to standard output");
  }
}

int sample(const SampleArguments& arguments) {
  validate(arguments.options);
  StoredModel model = load_model(arguments.model);
  if (arguments.tokenizer) model.tokenizer = Tokenizer::load(*arguments.tokenizer);
  if (!model.tokenizer) {
    fail_input("{} has no tokenizer; name its tokenizer.json, or `bytes`, with --tokenizer",
               model.source);
  }
  Sampler sampler(model.shape(), [&](const Parameter& parameter) { return model.read(parameter); });

  // The prompt is printed once it has been accepted.
  std::string unprinted = repair_utf8(arguments.prompt);
  const auto print = [&](std::string_view text) {
    print_now(unprinted.append(text));
    unprinted.clear();
  };
  SampleOptions options = arguments.options;
  options.bos = model.prompts_need_bos;
  const Sample result = sampler.continue_text(*model.tokenizer, arguments.prompt, options, print);
  print("\n");
  if (result.prompt_tokens_cut > 0) {
    note("warning: the model's context is {} tokens, so it did not see the prompt's first {}",
         model.shape().context, result.prompt_tokens_cut);
  }
  return 0;
}

}  // namespace

void add_sample(Command root) {
  const auto arguments = std::make_shared<SampleArguments>();
  SampleOptions& options = arguments->options;
  Command command = root.subcommand("sample", "Continue a prompt, on the CPU");
  command.option("model", arguments->model, kModelHelp, Need::required);
  command.option("--prompt", arguments->prompt, "The start of a document (empty)");
  command.option("--tokens", options.tokens, "How many tokens to generate (200)");
  command.option("--temperature", options.temperature, "0 always takes the likeliest token (0.8)");
  command.option("--top-k", options.top_k, "Draw among this many of the likeliest tokens (all)");
  command.option("--top-p", options.top_p,
                 "Draw among the fewest tokens that hold this much probability (1)");
  command.option("--seed", options.seed, "The same seed gives the same text (0)");
  command.option("--tokenizer", arguments->tokenizer,
                 "A tokenizer.json, a hub id or `bytes`, in place of the model's own");
  command.flag("--stop", options.stop_at_end, "Stop when the model ends the document");
  command.on_run([arguments] { return sample(*arguments); });
}

}  // namespace stoker::cli
