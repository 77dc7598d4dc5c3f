#include "llmc/flags.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <variant>

#include "config/settings.h"
#include "core/error.h"
#include "core/process.h"
#include "core/spelling.h"
#include "formats/foreign_tensors.h"

namespace stoker::llmc {
namespace {

constexpr int64_t kVocab = 50257;
constexpr double kLargestValue = 2'147'483'647;

struct Flag {
  std::string_view name;
  std::variant<std::string*, int64_t*, double*> field;
  const char* help;
  double least = 0;
};

std::vector<Flag> flags_of(Flags& f) {
  return {
      {"-i", &f.train_pattern, "training shards, as a pattern"},
      {"-j", &f.val_pattern, "validation shards"},
      {"-e", &f.model, "a model file, or dN, gpt2:dN or gpt3:cN for new weights"},
      {"-o", &f.folder, "folder for main.log and checkpoints"},
      {"-y", &f.resume, "1: go on from the newest checkpoint there"},
      {"-n", &f.checkpoint_every, "steps between checkpoints; 0: none"},
      {"-nk", &f.checkpoints_kept, "checkpoints to keep; 0: all"},
      {"-nm", &f.major_checkpoint_every, "steps between checkpoints that are never removed"},
      {"-b", &f.micro_batch, "sequences of one pass on one GPU", 1},
      {"-t", &f.length, "tokens of a sequence", 1},
      {"-d", &f.batch_tokens, "tokens of a step; -1: one pass on each GPU", -1},
      {"-x", &f.steps, "steps; -1: one epoch", -1},
      {"-k", &f.schedule, "cosine, linear, constant or wsd"},
      {"-l", &f.rate, "peak learning rate"},
      {"-u", &f.warmup_steps, "warm-up steps"},
      {"-q", &f.final_rate_share, "the last rate, as a share of the peak"},
      {"-c", &f.weight_decay, "weight decay"},
      {"-sl", &f.skip_loss_z, "skip an update whose loss has a higher z-score; 0: off"},
      {"-sg", &f.skip_gradient_z, "the same for the gradient's norm"},
      {"-v", &f.val_every, "steps between validations"},
      {"-m", &f.val_batches, "passes of a validation; -1: all", -1},
      {"-s", &f.sample_every, "steps between samples; 0: none"},
      {"-g", &f.sample_length, "tokens of a sample, with the end-of-text that starts it"},
      {"-h", &f.hellaswag, "1: score HellaSwag at each validation"},
      {"-a", &f.overfit, "1: train on the first validation batch alone"},
      {"-r", &f.recompute, "recompute 0: nothing; 1: activations; 2: layers; -1: as needed", -1},
      {"-z", &f.zero_stage, "1: share the optimizer's state out among the ranks"},
      {"-f", &f.tf32, "no effect: no matmul runs in TF32"},
      {"-w", &f.master_weights, "no effect: master weights are always fp32"},
      {"-ge", &f.gelu_fusion, "no effect: GELU is fused wherever it can be"},
      {"-lg", &f.telemetry_every, "steps between lines of GPU telemetry; -1: none", -1},
      {"-pn", &f.ranks, "processes", 1},
      {"-pr", &f.rank, "this process's rank"},
      {"-pg", &f.gpus_per_node, "GPUs of each host", 1},
      {"-pi", &f.rendezvous, "how ranks meet: mpi, tcp or fs"},
      {"-ps", &f.server, "with tcp, the address of rank 0"},
      {"-pf", &f.rendezvous_folder, "with fs, a folder that all ranks see"},
  };
}

void assign(const Flag& flag, const std::string& text) {
  if (auto* const* word = std::get_if<std::string*>(&flag.field)) {
    **word = expand_home(text);  // no flag's word but a path starts with ~
    return;
  }
  auto* const* whole = std::get_if<int64_t*>(&flag.field);
  const std::optional<double> number = parse_number(text);
  if (!number || *number < flag.least || *number > kLargestValue ||
      (whole != nullptr && *number != std::floor(*number))) {
    fail_input("{} ({}) needs a {}number from {} to {}, not '{}'", flag.name, flag.help,
               whole != nullptr ? "whole " : "", flag.least, kLargestValue, text);
  }
  if (whole != nullptr) {
    **whole = static_cast<int64_t>(*number);
  } else {
    *std::get<double*>(flag.field) = *number;
  }
}

void check(const Flags& flags) {
  if (flags.steps == 0) fail_input("-x 0 trains nothing; `stoker eval` scores a model");
  if (flags.recompute > 2) fail_input("-r is 0, 1 or 2, not {}", flags.recompute);
  if (flags.resume != 0 && flags.folder.empty()) fail_input("-y 1 needs the run's folder in -o");
  if (flags.rank >= flags.ranks) fail_input("-pr must be under -pn, which is {}", flags.ranks);
}

int64_t step_tokens(const Flags& flags) {
  if (static_cast<double>(flags.micro_batch * flags.length) * static_cast<double>(flags.ranks) >
      kLargestValue) {
    fail_input("-b times -t is too many tokens for one pass; lower -b");
  }
  const int64_t pass = flags.micro_batch * flags.length * flags.ranks;
  if (flags.batch_tokens == -1) return pass;
  if (flags.batch_tokens > 0 && flags.batch_tokens % pass == 0) return flags.batch_tokens;
  fail_input("-d {} is not a multiple of -b times -t times the ranks, which is {}",
             flags.batch_tokens, pass);
}

}  // namespace

Flags parse_flags(const std::vector<std::string>& arguments) {
  Flags flags;
  const std::vector<Flag> known = flags_of(flags);
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (!word->starts_with('-') && word->find('=') != std::string::npos) {
      flags.settings.push_back(*word);
      continue;
    }
    const auto flag = std::ranges::find(known, *word, &Flag::name);
    if (flag == known.end()) {
      fail_input("'{}' is not a flag of train_gpt2cu; `stoker llmc --help` lists them", *word);
    }
    if (++word == arguments.end()) {
      fail_input("{} ({}) needs a value; `stoker llmc --help` lists the flags", flag->name,
                 flag->help);
    }
    assign(*flag, *word);
  }
  check(flags);
  return flags;
}

std::string usage() {
  std::string text =
      "Trains GPT-2 with the flags, files and log lines of llm.c's train_gpt2cu.\n"
      "Usage: stoker llmc [FLAG VALUE]... [section.key=value]...\n\n";
  Flags defaults;
  for (const Flag& flag : flags_of(defaults)) {
    const auto usual =
        std::visit([](auto* field) { return fmt::format("{}", *field); }, flag.field);
    text += fmt::format("  {:<4} {} ({})\n", flag.name, flag.help, usual.empty() ? "none" : usual);
  }
  return text;
}

std::optional<ModelConfig> described_model(const std::string& descriptor) {
  using Sizes = std::map<int64_t, std::pair<int64_t, int64_t>>;
  static const Sizes width_and_heads = {{6, {384, 6}},    {12, {768, 12}},  {24, {1024, 16}},
                                        {36, {1280, 20}}, {48, {1600, 25}}, {60, {1920, 30}},
                                        {72, {2880, 30}}, {84, {3456, 36}}};
  static const Sizes layers_and_head_size = {{384, {6, 64}},    {768, {12, 64}},   {1024, {24, 64}},
                                             {1536, {24, 96}},  {2048, {24, 128}}, {2560, {32, 80}},
                                             {4096, {32, 128}}, {12288, {96, 128}}};
  std::string names;
  for (const auto& [layers, sizes] : width_and_heads) {
    const std::string name = fmt::format("d{}", layers);
    names += name + " ";
    if (descriptor != name && descriptor != "gpt2:" + name) continue;
    return gpt2_config(layers, sizes.first, sizes.second, kVocab, 1024);
  }
  for (const auto& [width, sizes] : layers_and_head_size) {
    const std::string name = fmt::format("gpt3:c{}", width);
    names += name + " ";
    if (descriptor == name)
      return gpt2_config(sizes.first, width, width / sizes.second, kVocab, 2048);
  }
  if (descriptor.starts_with("gpt2:") || descriptor.starts_with("gpt3:") ||
      (descriptor.starts_with('d') &&
       descriptor.find_first_not_of("0123456789", 1) == std::string::npos)) {
    fail_input("-e: '{}' is no size that llm.c has; use one of {}or a model file", descriptor,
               names);
  }
  return std::nullopt;
}

Config translate(const Flags& flags, const ModelConfig& model, int64_t train_tokens) {
  if (flags.length > model.context) {
    fail_input("-t {} is over the model's context of {}; lower it", flags.length, model.context);
  }
  const int64_t batch_tokens = step_tokens(flags);
  const int64_t steps = flags.steps > 0 ? flags.steps : train_tokens / batch_tokens;
  if (steps == 0) {
    fail_input("the {} training tokens are less than a step of {}; set -x or lower -d",
               train_tokens, batch_tokens);
  }
  const int64_t val_rows =
      std::max<int64_t>(flags.val_batches, 0) * flags.micro_batch * flags.ranks;
  constexpr const char* kRecompute[] = {"auto", "none", "activations", "layers"};

  Settings settings;
  const auto set = [&](const char* flag, const char* key, const auto& value) {
    try {
      settings.add({{key, fmt::format("{}", value)}});
    } catch (const InputError& error) {
      fail_input("{}: {}", flag, error.what());
    }
  };
  set("-x", "train.steps", steps);
  set("-d", "train.batch_tokens", batch_tokens);
  set("-t", "train.sequence_length", flags.length);
  set("-b", "train.micro_batch", flags.micro_batch);
  set("-r", "train.recompute", kRecompute[flags.recompute + 1]);
  set("-z", "train.zero", flags.zero_stage == 1 ? 1 : 0);
  set("-sl", "train.skip_loss_z", flags.skip_loss_z);
  set("-sg", "train.skip_gradient_z", flags.skip_gradient_z);
  set("-k", "optim.schedule", flags.schedule);
  set("-l", "optim.lr", flags.rate);
  set("-u", "optim.warmup_steps", flags.schedule == "constant" ? 0 : flags.warmup_steps);
  set("-q", "optim.final_lr_share", flags.final_rate_share);
  set("-c", "optim.weight_decay", flags.weight_decay);
  set("-v", "eval.every_steps", flags.val_every);
  set("-v", "eval.at_start", true);
  set("-m", "eval.tokens", val_rows * flags.length);
  set("-n", "checkpoint.every_steps", flags.checkpoint_every);
  set("-n", "checkpoint.every_seconds", 0);
  set("-n", "checkpoint.keep", flags.checkpoint_every > 0 && !flags.folder.empty() ? 1 : 0);
  settings.add_arguments(flags.settings);
  return settings.resolve({.model = model});
}

}  // namespace stoker::llmc
