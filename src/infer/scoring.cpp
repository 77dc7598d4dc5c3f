#include "infer/scoring.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/run_files.h"
#include "data/conversation_rows.h"
#include "formats/vocabulary.h"
#include "infer/core_score.h"
#include "infer/evaluate.h"
#include "infer/multiple_choice.h"
#include "train/setup.h"

namespace stoker {
namespace {

// Passes larger than this are no faster.
constexpr int64_t kPassTokens = 65'536;
constexpr int64_t kLengthStep = 16;

// A step of no more than `rows` sequences, so that little work needs little memory.
Config with_step(Config config, int64_t rows) {
  TrainConfig& train = config.train;
  const int64_t sequences = std::clamp<int64_t>(kPassTokens / train.sequence_length, 1, rows);
  train.batch_tokens =
      (train.micro_batch > 0 ? train.micro_batch : sequences) * train.sequence_length;
  return config;
}

Config for_length(const StoredModel& model, const Settings& settings, int64_t length) {
  Config config = settings.resolve({.model = model.shape()});
  config.train.sequence_length = std::min(round_up(length, kLengthStep), config.model.context);
  return config;
}

Figures score_data(StoredModel model, const Settings& settings, const std::string& path) {
  const Config config = settings.resolve({.model = model.shape()});
  refuse_text_without_tokenizer(model, path);
  Dataset data = open_data(path, model.tokenizer);
  check_tokenizer_size(model, data, path);
  grow_vocabulary(model, config.model.vocab);
  if (data.val.tokens.empty()) {
    fail_input("{} has no tokens to validate on; it needs a *val*.bin shard", path);
  }
  data.val.tokens.limit_ids(config.model.vocab);
  const int64_t rows = ceil_div(data.val.tokens.size() - 1, config.train.sequence_length);
  describe_conversations(data.val, "validation", config.train.sequence_length);
  Runtime runtime(with_step(config, rows), Purpose::evaluation, Ranks::alone(),
                  data.val.tokens.has_conversations());
  install_weights(runtime.engine(), model);
  const Evaluation result =
      *evaluate(runtime.engine(), data.val, data.token_bytes, config.eval.tokens);
  if (!std::isfinite(result.loss)) fail_run("{} gives a loss of {}", model.source, result.loss);

  Figures figures;
  figures.add("val_loss", result.loss, 6)
      .add("val_bpb", result.bits_per_byte, 6)
      .add("perplexity", std::exp(result.loss), 4)
      .add_all(figures_of(result.sources))
      .count("tokens", result.tokens);
  return result.bits_per_byte ? figures.count("bytes", result.bytes) : figures;
}

Figures score_hellaswag(const StoredModel& model, const Settings& settings,
                        const std::string& path) {
  const std::vector<Question> questions =
      load_questions(path, model.tokenizer, model.shape().vocab);
  const Config config = for_length(model, settings, length_needed(questions));
  check_questions_fit(questions, config.train.sequence_length);
  Runtime runtime(with_step(config, std::ssize(questions) * std::ssize(questions[0].endings)),
                  Purpose::evaluation);
  install_weights(runtime.engine(), model);
  const ChoiceScores scores = *score_questions(runtime.engine(), questions);
  return Figures()
      .add("hellaswag", scores.accuracy(), 6)
      .add("hellaswag_loss", scores.right_ending_loss, 6)
      .count("correct", scores.correct)
      .count("questions", scores.questions);
}

Figures score_bundle(const StoredModel& model, const Settings& settings, const std::string& path) {
  const Config config = with_step(for_length(model, settings, model.shape().context), 1);
  const int64_t most = settings.has("eval.core_questions") ? config.eval.core_questions : 0;
  const std::vector<CoreTask> tasks =
      load_core_tasks(path, model.tokenizer, config.model.vocab, most);
  check_core_fits(tasks, config.model);
  Runtime runtime(config, Purpose::evaluation);
  install_weights(runtime.engine(), model);
  return *score_core(runtime.engine(), runtime.target(), tasks);
}

}  // namespace

Settings scoring_settings(const std::string& model_path,
                          const std::vector<std::string>& overrides) {
  Settings settings;
  settings.add({{"eval.tokens", "0"}});
  if (const std::string path = RunFiles{model_path}.config(); is_regular_file(path)) {
    const Config run = config_from_toml(read_text_file(path, kMostConfigBytes), path);
    settings.add({{"eval.tokens", std::to_string(run.eval.tokens)},
                  {"train.sequence_length", std::to_string(run.train.sequence_length)}});
  }
  settings.add_arguments(overrides);
  return settings;
}

Figures score(const StoredModel& model, const Settings& settings, const std::string& data_path,
              const std::string& hellaswag_path, const std::string& core_path) {
  Figures figures;
  if (!data_path.empty()) figures.add_all(score_data(model, settings, data_path));
  if (!hellaswag_path.empty()) figures.add_all(score_hellaswag(model, settings, hellaswag_path));
  if (!core_path.empty()) figures.add_all(score_bundle(model, settings, core_path));
  return figures;
}

std::vector<float> token_losses(const StoredModel& model, const Settings& settings,
                                std::span<const int32_t> tokens) {
  const int64_t count = std::ssize(tokens) - 1;
  if (count < 1 || count > model.shape().context) {
    fail_input("this model scores 2 to {} tokens at once, not {}", model.shape().context + 1,
               tokens.size());
  }
  for (const int32_t id : tokens) {
    if (id >= 0 && id < model.shape().vocab) continue;
    fail_input("{} is no token of this model, which has {} ids", id, model.shape().vocab);
  }
  const Config config = with_step(for_length(model, settings, count), 1);
  Runtime runtime(config, Purpose::evaluation);
  install_weights(runtime.engine(), model);
  std::vector<int32_t> inputs(tokens.begin(), tokens.end() - 1);
  std::vector<int32_t> targets(tokens.begin() + 1, tokens.end());
  inputs.resize(config.train.sequence_length, 0);
  targets.resize(inputs.size(), -1);
  std::vector<float> losses = runtime.engine().row_losses(inputs, targets);
  losses.resize(count);
  return losses;
}

}  // namespace stoker
