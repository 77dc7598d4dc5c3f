#include "config/config.h"

#include <algorithm>

#include "config/keys.h"
#include "config/toml_entries.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "model/captured.h"

namespace stoker {
namespace {

void validate_batch(const Config& config) {
  const TrainConfig& train = config.train;
  if (train.sequence_length > config.model.context) {
    fail_input("train.sequence_length ({}) is over model.context ({}); lower it or raise that",
               train.sequence_length, config.model.context);
  }
  if (train.batch_tokens % train.sequence_length != 0) {
    fail_input("train.batch_tokens ({}) is not a whole number of sequences of {} tokens; try {}",
               train.batch_tokens, train.sequence_length,
               round_up(train.batch_tokens, train.sequence_length));
  }
  if (const int64_t parts = int64_t{1} << train.batch_doublings;
      train.step_sequences() % parts != 0) {
    fail_input(
        "train.batch_doublings ({}) starts with 1/{} of a step's {} sequences, which is no whole "
        "number; lower it, or try train.batch_tokens={}",
        train.batch_doublings, parts, train.step_sequences(),
        round_up(train.batch_tokens, parts * train.sequence_length));
  }
  if (train.micro_batch > 0 && train.step_sequences() % train.micro_batch != 0) {
    fail_input(
        "train.micro_batch ({}) does not divide the {} sequences of a step (train.batch_tokens {} "
        "over a length of {}); pick a divisor, or leave it out",
        train.micro_batch, train.step_sequences(), train.batch_tokens, train.sequence_length);
  }
}

std::map<std::string, std::string> module_settings(const Config& config) {
  return config.model.captured ? config.model.captured->settings : CapturedModel().settings;
}

}  // namespace

int64_t TrainConfig::last_step() const {
  const int64_t by_tokens = ceil_div(tokens, batch_tokens);
  return steps > 0 && by_tokens > 0 ? std::min(steps, by_tokens) : std::max(steps, by_tokens);
}

double TrainConfig::share_spent(int64_t steps_done, int64_t tokens_done) const {
  const auto share = [](int64_t used, int64_t budget) {
    return budget > 0 ? static_cast<double>(used) / static_cast<double>(budget) : 0;
  };
  return std::max(share(steps_done, steps), share(tokens_done, round_up(tokens, batch_tokens)));
}

void validate(const Config& config) {
  validate(config.model);
  validate_batch(config);
  if (config.train.last_step() == 0 && config.train.seconds == 0) {
    fail_input("the run has no budget; set train.steps, train.tokens or train.seconds above 0");
  }
  if (config.train.warmup > 0 && config.optim.warmup_steps > 0) {
    fail_input("train.warmup and optim.warmup_steps both set the warm-up; keep one of them");
  }
}

std::string to_toml(const Config& config) {
  Config copy = config;
  std::string text = fmt::format("preset = \"{}\"\n", config.preset);
  std::string_view section;
  for (const Key& key : keys_of(copy)) {
    if (key.section() != section) text += fmt::format("\n[{}]\n", section = key.section());
    text += fmt::format("{:<34} # {}\n", fmt::format("{} = {}", key.leaf(), key.toml()), key.help);
  }
  for (const auto& [name, value] : module_settings(config)) {
    if (section != "module") text += fmt::format("\n[{}]\n", section = "module");
    text += fmt::format("{} = {}\n", name, toml_value(value));
  }
  return text;
}

std::string to_toml(const ModelConfig& model) {
  Config config{.model = model};
  std::string text = "[model]\n";
  for (const Key& key : stored_model_keys(config)) {
    text += fmt::format("{} = {}\n", key.leaf(), key.toml());
  }
  return text;
}

std::vector<Change> changes(const Config& before, const Config& now) {
  Config old_config = before;
  Config new_config = now;
  const std::vector<Key> old_keys = keys_of(old_config);
  const std::vector<Key> new_keys = keys_of(new_config);
  std::vector<Change> found;
  for (size_t i = 0; i < new_keys.size(); ++i) {
    const Key& key = new_keys[i];
    Change change{std::string(key.name), old_keys[i].toml(), key.toml(),
                  key.has(Key::kFreeOnResume)};
    if (change.before != change.now) found.push_back(std::move(change));
  }
  // What a model file computes is compared by its hash, so it may move, or gain a setting.
  const std::map<std::string, std::string> earlier = module_settings(before);
  for (const auto& [name, value] : module_settings(now)) {
    if (!earlier.contains(name) || earlier.at(name) == value) continue;
    found.push_back(
        {"module." + name, toml_value(earlier.at(name)), toml_value(value), name == "file"});
  }
  return found;
}

std::vector<std::string> resume_conflicts(const Config& before, const Config& now) {
  Config scratch;
  const std::vector<Key> keys = keys_of(scratch);
  // Any other schedule is stretched over the budget, so the steps taken would have differed.
  const bool open_ended = now.optim.schedule == ScheduleKind::constant && now.train.warmup == 0 &&
                          !now.train.grows() && now.optim.average == 0 &&
                          now.optim.muon_warmdown == 0 && now.optim.table_warmdown == 0;

  std::vector<std::string> conflicts;
  for (const Change& change : changes(before, now)) {
    if (change.free_on_resume) continue;
    const auto key = std::ranges::find(keys, change.key, &Key::name);
    if (open_ended && key != keys.end() && key->has(Key::kBudget)) continue;
    conflicts.push_back(change.text());
  }
  return conflicts;
}

}  // namespace stoker
