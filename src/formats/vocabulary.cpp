#include "formats/vocabulary.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "data/mixture_plan.h"
#include "data/tokenizer/published.h"
#include "formats/foreign_tensors.h"
#include "formats/huggingface/folder.h"

namespace stoker {
namespace {

// Tables are often padded to a round size, but never by this much.
constexpr int64_t kMostPadding = 1024;

std::vector<float> with_mean_rows(std::vector<float> table, int64_t cols, int64_t rows) {
  const int64_t old_size = std::ssize(table);
  const int64_t old_rows = old_size / cols;
  std::vector<double> sums(cols);
  for (int64_t i = 0; i < old_size; ++i) sums[i % cols] += table[i];
  table.resize(rows * cols);
  for (int64_t i = old_size; i < rows * cols; ++i) {
    table[i] = static_cast<float>(sums[i % cols] / static_cast<double>(old_rows));
  }
  return table;
}

bool holds_ids(const std::string& pattern) {
  const std::string path = only_match(pattern);
  return is_data_folder(path) || (is_regular_file(path) && path.ends_with(".bin") &&
                                  shard_role(file_name(path)) != ShardRole::none);
}

bool has_ids_from(int64_t vocab, Dataset data) {
  try {
    data.limit_ids(vocab);
    return false;
  } catch (const InputError&) {
    return true;
  }
}

}  // namespace

Tokenizer joined_tokenizer(const Tokenizer& other, const Tokenizer& models) {
  if (models.vocab_size() > other.vocab_size()) return models;
  if (models.published().files.empty()) return other;
  PublishedFiles published = models.published();
  const bool says_more = other.vocab_size() > models.vocab_size() ||
                         (other.published().has_chat_template() && !published.has_chat_template());
  if (says_more && other.published().files.contains(kTokenizerConfigName)) {
    published.take_tokenizer_files(other.published());
    if (other.end() && other.end() != models.end()) published.stop_also_at(*other.end());
  }
  return other.with(std::move(published));
}

void refuse_text_without_tokenizer(const StoredModel& model, const std::string& data_path) {
  if (model.tokenizer) return;
  // The texts of a mixture take the tokenizer of its data folders, if it has any.
  const std::optional<MixturePlan> mixture = find_mixture_plan(only_match(data_path));
  if (std::ranges::any_of(mixture ? mixture->paths : std::vector{data_path}, holds_ids)) return;
  fail_input(
      "{} has no tokenizer, so {} cannot be turned into its ids; run `stoker prepare` with "
      "--tokenizer and the tokenizer that the model was trained with, and give that folder",
      model.source, data_path);
}

void check_tokenizer_size(const StoredModel& model, const Dataset& data, const std::string& path) {
  if (model.tokenizer || !data.tokenizer || !model.config) return;
  const int64_t tokens = data.tokenizer->vocab_size();
  const int64_t vocab = model.config->vocab;
  if (std::abs(vocab - tokens) > kMostPadding && huggingface::is_model_folder(model.source)) {
    fail_input(
        "{} was made with another tokenizer than the model's, of {} tokens for its {}; prepare it "
        "with --tokenizer and the model's, or if this is the right one, copy it into {}",
        path, tokens, vocab, model.source);
  }
  note("warning: {} has no tokenizer, so stoker cannot check that the ids in {} are its own",
       model.source, path);
}

void grow_vocabulary(StoredModel& model, int64_t vocab) {
  if (!model.config || model.config->vocab >= vocab) return;
  note("the tables of {} grow from {} tokens to {}", model.source, model.config->vocab, vocab);
  const std::map<std::string, Parameter> before = parameters_of(*model.config);
  model.config->vocab = vocab;
  for (const auto& [name, parameter] : parameters_of(*model.config)) {
    const auto stored = model.tensors.find(name);
    const std::vector<int64_t>& old_shape = before.at(name).shape;
    if (parameter.shape == old_shape || stored == model.tensors.end()) continue;
    if (stored->second.shape != old_shape) continue;
    stored->second = {parameter.shape, [read = stored->second.read, cols = parameter.shape.back(),
                                        vocab] { return with_mean_rows(read(), cols, vocab); }};
  }
}

void make_room_for(const Dataset& data, int64_t least_vocab, StoredModel& model) {
  if (!model.config) return;
  const int64_t vocab = model.config->vocab;
  const int64_t tokens = data.tokenizer ? data.tokenizer->vocab_size() : 0;
  const bool asked = least_vocab > vocab;
  // Only the model's own tokenizer can show that a larger one is the same, with tokens added.
  if (tokens > vocab ? asked || model.tokenizer : asked && has_ids_from(vocab, data)) {
    grow_vocabulary(model, asked ? least_vocab : tokens);
  }
}

}  // namespace stoker
