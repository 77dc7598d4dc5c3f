#include "train/origin.h"

#include <algorithm>
#include <filesystem>

#include "config/keys.h"
#include "core/error.h"
#include "core/log.h"
#include "formats/vocabulary.h"
#include "train/checkpoint.h"

namespace stoker {
namespace {

// The settings of the run that wrote the model's file.
std::optional<Config> recipe_of(const StoredModel& model) {
  if (!Provenance::of_file(model.source)) return std::nullopt;
  if (std::optional<Config> config = Checkpoint::config_in(model.source)) return config;
  const std::string path = RunFiles{parent_folder(model.source)}.config();
  if (!is_regular_file(path)) return std::nullopt;
  return config_from_toml(read_text_file(path, kMostConfigBytes), path);
}

Checkpoint checkpoint_to_branch_from(const std::string& path) {
  if (!is_folder(path)) {
    if (!Checkpoint::config_in(path)) {
      fail_input("{} has no optimizer's state; give --from a run or a checkpoint, or use --init",
                 path);
    }
    if (std::optional<Checkpoint> checkpoint = Checkpoint::open(path))
      return std::move(*checkpoint);
    fail_input("{} is damaged: its checksum does not match; give --from another checkpoint", path);
  }
  for (const std::string& file : RunFiles{path}.checkpoints()) {
    if (std::optional<Checkpoint> checkpoint = Checkpoint::open(file))
      return std::move(*checkpoint);
    note("warning: {} is damaged (its checksum does not match); going back to before it", file);
  }
  fail_input("{} has no checkpoint, so no optimizer's state; use --init to start from its weights",
             path);
}

// Whether starting again in `run` would remove `path`.
bool is_part_of(const RunFiles& run, const std::string& path) {
  std::error_code ignored;
  const std::filesystem::path inside = std::filesystem::relative(path, run.folder, ignored);
  if (inside.empty()) return false;
  const std::string first = inside.begin()->string();
  return first == "." || (run.owns(first) && first != file_name(run.earlier_runs_folder()));
}

// These change what a position sees, and no tensor's meaning.
bool is_about_context(const std::string& key) {
  return key == "model.context" || key == "model.document_separator" ||
         key.starts_with("model.window") || key.starts_with("model.rotary_");
}

// 0 when one is in seconds and the other is not.
double budget_ratio(const TrainConfig& before, const TrainConfig& now) {
  if (before.seconds > 0 && now.seconds > 0) return before.seconds / now.seconds;
  if (before.last_step() == 0 || now.last_step() == 0) return 0;
  return static_cast<double>(before.last_step()) / static_cast<double>(now.last_step());
}

void check_branch(const CheckpointNotes& parent, const Config& config) {
  std::string lines;
  for (const Change& change : changes(parent.config, config)) {
    const bool fixed = change.key == "optim.kind" || change.key.starts_with("train.batch_") ||
                       (change.key.starts_with("model.") && !is_about_context(change.key));
    if (fixed) lines += "\n  " + change.text();
  }
  if (!lines.empty()) {
    fail_input(
        "--from keeps the optimizer's state and the count of steps, so these cannot change:{}\n"
        "Leave them out. For another optimizer or batch, or for added tokens, use --init with "
        "--keep-recipe, which starts a new optimizer",
        lines);
  }
  const TrainConfig& train = config.train;
  const RunState& state = parent.state;
  if (train.share_spent(state.step, state.tokens(train.batch_tokens)) >= 1 ||
      (train.seconds > 0 && state.training_seconds >= train.seconds)) {
    fail_input(
        "the checkpoint in --from has had {} steps and {:.1f} s, which count towards the budget "
        "and use it up; set a larger one, such as train.steps={}",
        state.step, state.training_seconds, 2 * state.step);
  }
}

void warn_of_other_recipe(const Config& theirs, const Settings& settings, const Config& ours) {
  std::string lines;
  for (const Change& change : changes(theirs, ours)) {
    if (!settings.has(change.key)) lines += "\n  " + change.text();
  }
  if (lines.empty()) return;
  note(
      "warning: --init takes only the weights, and these settings differ from those that trained "
      "them:{}\nAdd --keep-recipe to keep them, or use --from to keep the optimizer's state too",
      lines);
}

std::string unquoted(std::string toml) {
  std::erase(toml, '"');
  return toml;
}

// A preset may have changed since the run began, or may choose otherwise on this machine. Whatever
// the user left to it, then and now, stays as it was. If they have changed what a resume cannot,
// all stays as it is now, for RunFolder to list the differences.
Config with_begun_defaults(Config config, const Settings& given, const ConfigDefaults& defaults,
                           const std::string& checkpoint) {
  const std::optional<Settings> given_then = Checkpoint::given_in(checkpoint);
  if (!given_then) return config;
  const Config begun = Checkpoint::config_in(checkpoint).value();
  if (begun.preset != config.preset) return config;

  Config kept = config;
  const std::vector<Key> keys = keys_of(kept);
  for (const Change& change : changes(begun, config)) {
    if (change.key.starts_with("module.")) continue;  // no preset has those
    const Key& key = find_key(keys, change.key);
    const bool is_chosen = given.has(key.name) || given_then->has(key.name) ||
                           (defaults.model && key.section() == "model") ||
                           (defaults.vocab && key.name == "model.vocab");
    if (!is_chosen) key.set(unquoted(change.before));
    if (is_chosen && !key.has(Key::kFreeOnResume | Key::kBudget)) return config;
  }
  validate(kept);
  return kept;
}

}  // namespace

Origin::Origin(const std::string& init_path, const std::string& run_path,
               const StartOptions& options) {
  if (options.force && !init_path.empty() && is_part_of({run_path}, init_path)) {
    fail_input("--force would delete {}, which the run is to start from; pick another --out",
               init_path);
  }
  if (!run_path.empty() && !options.force) load_own(run_path, !init_path.empty());
  const bool resumes_branch = provenance_.branch_step > 0;
  is_branch_ = resumes_branch || options.inherit == Inherit::state;
  // A branch's parent often goes on training, and its folder then means another checkpoint.
  if (!init_path.empty() && !(resumes_branch && init_path == provenance_.init)) {
    load_init(init_path, options.inherit);
  }
  if (init_ && !init_->training_caveat.empty()) note("{}: {}", init_path, init_->training_caveat);
  if (init_ && !provenance_.init.empty()) grow_vocabulary(*init_, own_->config.value().vocab);

  if (!is_branch_ && options.inherit == Inherit::weights) return;
  if (model() == nullptr)
    fail_input("--keep-recipe needs --init, with the run whose recipe to keep");
  const StoredModel& source = provenance_.init.empty() ? *model() : *own_;
  recipe_ = recipe_of(source);
  if (!recipe_) {
    fail_input(
        "{} does not say how it was trained; give a run folder or a checkpoint, or leave out "
        "--keep-recipe",
        source.source);
  }
}

// RunFolder says what is damaged, and which of the run's files it takes.
void Origin::load_own(const std::string& run_path, bool has_init) {
  const QuietLog quiet;
  const RunFiles run{run_path};
  std::vector<std::string> files = run.checkpoints();
  files.push_back(run.model());
  std::string began_from;
  for (const std::string& file : files) {
    const std::optional<Provenance> provenance = Provenance::of_file(file);
    if (!provenance) continue;
    try {
      own_ = load_model(file);
      provenance_ = *provenance;
      return;
    } catch (const InputError&) {
      began_from = provenance->init;
    }
  }
  if (has_init || began_from.empty()) return;
  fail_input(
      "every checkpoint of {} is damaged, and it began from {}; name that model again to start "
      "again from it",
      run_path, began_from);
}

void Origin::load_init(const std::string& path, Inherit inherit) {
  try {
    if (inherit == Inherit::state) {
      branch_ = std::make_shared<const Checkpoint>(checkpoint_to_branch_from(path));
    }
    init_ = load_model(branch_ ? branch_->path() : path);
  } catch (const InputError& error) {
    if (path != provenance_.init) throw;
    note("the run has begun, so it does without --init ({})", error.what());
  }
}

const StoredModel* Origin::model() const {
  if (init_) return &*init_;
  return provenance_.init.empty() ? nullptr : &*own_;
}

ConfigDefaults Origin::defaults() const {
  if (model() == nullptr) return {};
  ConfigDefaults defaults{.model = recipe_ ? recipe_->model : model()->config, .recipe = recipe_};
  if (defaults.model && model()->config) {
    defaults.model->definition = model()->config->definition;
    defaults.model->captured = model()->config->captured;
  }
  return defaults;
}

// The run's own comes first, as it says how the run's text became tokens.
std::optional<Tokenizer> Origin::tokenizer() const {
  if (!provenance_.init.empty()) return own_->tokenizer;
  return model() == nullptr ? std::nullopt : model()->tokenizer;
}

Config Origin::resolve(const Settings& settings, const ConfigDefaults& defaults) const {
  Config config = settings.resolve(defaults);
  if (is_branch_) {
    // These are shares of the budget, and must not begin again because that has grown.
    TrainConfig& train = config.train;
    const double ratio = budget_ratio(recipe_->train, train);
    if (!settings.has("train.warmup")) train.warmup = std::min(train.warmup * ratio, 1.0);
    if (!settings.has("train.growth") && train.grows()) {
      train.growth = std::min(train.growth * ratio, 1.0);
    }
  }
  return own_ ? with_begun_defaults(config, settings, defaults, own_->source) : config;
}

void Origin::review(const Settings& settings, const Config& config) const {
  if (own_) return;  // the first launch has done so
  if (branch_) check_branch(branch_->notes(), config);
  if (!init_ || recipe_) return;
  if (const std::optional<Config> theirs = recipe_of(*init_)) {
    warn_of_other_recipe(*theirs, settings, config);
  }
}

std::optional<Tokenizer> Origin::tokenizer_used_on(const Dataset& data) const {
  return own_ && provenance_.data_hash == data.hash ? own_->tokenizer : std::nullopt;
}

}  // namespace stoker
