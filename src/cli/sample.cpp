#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <memory>

#include "cli/commands.h"
#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "formats/stored_model.h"
#include "formats/vocabulary.h"
#include "infer/sampler.h"

namespace stoker::cli {
namespace {

struct SampleArguments {
  std::string model;
  std::optional<std::string> prompt, system, tokenizer;
  bool chat = false;
  SampleOptions options;
};

void print_now(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_run("cannot write to standard output");
  }
}

void use_tokenizer(const std::string& source, StoredModel& model) {
  const Tokenizer named = Tokenizer::load(source);
  if (model.tokenizer && !named.agrees_with(*model.tokenizer)) {
    fail_input("--tokenizer: {} has other tokens than {} was trained with; leave it out", source,
               model.source);
  }
  model.tokenizer = model.tokenizer ? joined_tokenizer(named, *model.tokenizer) : named;
}

void warn_if_cut(const Sample& sample, const StoredModel& model) {
  if (sample.prompt_tokens_cut == 0) return;
  note("warning: the model's context is {} tokens, so it did not see the prompt's first {}",
       model.shape().context, sample.prompt_tokens_cut);
}

void continue_prompt(const SampleArguments& arguments, const StoredModel& model, Sampler& sampler) {
  const std::string prompt = arguments.prompt.value_or("");
  // The prompt is printed once it has been accepted.
  std::string unprinted = repair_utf8(prompt);
  const auto print = [&](std::string_view text) {
    print_now(unprinted.append(text));
    unprinted.clear();
  };
  SampleOptions options = arguments.options;
  options.bos = model.prompts_need_bos;
  const Sample result = sampler.continue_text(*model.tokenizer, prompt, options, print);
  print("\n");
  warn_if_cut(result, model);
}

std::optional<std::string> read_message() {
  for (std::string line;;) {
    if (isatty(STDIN_FILENO) != 0) std::fputs("> ", stderr);
    if (!std::getline(std::cin, line)) return std::nullopt;
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) return decode_text(line);
  }
}

void chat(const SampleArguments& arguments, const StoredModel& model, Sampler& sampler) {
  model.tokenizer->require_chat_template();
  std::vector<Message> messages;
  if (arguments.system) messages.push_back({"system", *arguments.system});
  const auto answer = [&](const std::string& message) {
    messages.push_back({"user", message});
    const Sample result = sampler.answer(*model.tokenizer, messages, arguments.options, print_now);
    print_now("\n");
    warn_if_cut(result, model);
    messages.push_back({"assistant", result.text});
  };
  if (arguments.prompt) return answer(*arguments.prompt);
  while (const std::optional<std::string> message = read_message()) answer(*message);
}

int sample(const SampleArguments& arguments) {
  validate(arguments.options);
  if (arguments.system && !arguments.chat) fail_input("--system needs --chat");
  StoredModel model = load_model(arguments.model);
  if (arguments.tokenizer) use_tokenizer(*arguments.tokenizer, model);
  if (!model.tokenizer) {
    fail_input("{} has no tokenizer; name its tokenizer.json, or `bytes`, with --tokenizer",
               model.source);
  }
  Sampler sampler(model.shape(), [&](const Parameter& parameter) { return model.read(parameter); });
  (arguments.chat ? chat : continue_prompt)(arguments, model, sampler);
  return 0;
}

}  // namespace

void add_sample(Command root) {
  const auto arguments = std::make_shared<SampleArguments>();
  SampleOptions& options = arguments->options;
  Command command = root.subcommand("sample", "Continue a prompt or chat, on the CPU");
  command.option("model", arguments->model, kModelHelp, Need::required);
  command.option("--prompt", arguments->prompt,
                 "The start of a document, or with --chat a message");
  command.flag("--chat", arguments->chat,
               "Answer the prompt, or else each line of standard input, through the chat template");
  command.option("--system", arguments->system, "The system message of --chat");
  command.flag("--special-tokens", options.special_tokens,
               "Read spellings such as <|endoftext|> in the prompt as tokens, not as text");
  command.option("--tokens", options.tokens, "How many tokens to generate (200)");
  command.option("--temperature", options.temperature, "0 always takes the likeliest token (0.8)");
  command.option("--top-k", options.top_k, "Draw among this many of the likeliest tokens (all)");
  command.option("--top-p", options.top_p,
                 "Draw among the fewest tokens that hold this much probability (1)");
  command.option("--seed", options.seed, "The same seed gives the same text (0)");
  command.option("--tokenizer", arguments->tokenizer,
                 "A tokenizer.json, a folder, a hub id or `bytes`, for a model without one");
  command.flag("--stop", options.stop_at_end, "Stop when the model ends the document");
  command.flag("--ignore-end", options.ignore_end,
               "Go on past a published model's end token, where transformers would stop");
  command.on_run([arguments] { return sample(*arguments); });
}

}  // namespace stoker::cli
