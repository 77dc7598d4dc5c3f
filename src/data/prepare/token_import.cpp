#include "data/prepare/token_import.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/log.h"
#include "core/progress.h"
#include "data/manifest.h"
#include "data/named_shards.h"
#include "data/prepare/destination.h"
#include "data/prepare/listing.h"
#include "data/shard_names.h"
#include "data/tokenizer/spec.h"

namespace stoker {
namespace {

constexpr int64_t kMostHeldOutTokens = 2 * kMiB;  // about the 8 MiB of text that are held out

void refuse_text_options(const PrepareOptions& options) {
  if (options.vocab || !options.special_tokens.empty() || options.tokenizer_chars ||
      options.tokenizer_document_chars || options.packed_context || options.read.column ||
      options.read.separator) {
    fail_input(
        "{} holds token ids, which are copied as they are; leave out the options that read text, "
        "train a tokenizer or pack",
        options.inputs.at(0));
  }
}

std::vector<std::string> paths_of(const std::vector<Input>& inputs) {
  std::vector<std::string> paths;
  for (const Input& input : inputs) paths.push_back(input.path());
  return paths;
}

// Without --val, the names decide, if some say train and some val.
SplitPaths choose_splits(const std::vector<Input>& inputs, const std::vector<Input>& val_inputs) {
  const SplitPaths given{paths_of(inputs), paths_of(val_inputs)};
  const auto has = [&](ShardRole role) {
    return std::ranges::count(given.train, role,
                              [](const auto& path) { return shard_role(file_name(path)); }) > 0;
  };
  if (!has(ShardRole::train)) return given;
  SplitPaths named = sort_into_splits(given.train);
  if (!named.neither.empty()) {
    fail_input("the name of {} says neither train nor val, as others do; rename it or leave it out",
               named.neither[0]);
  }
  if (!given.val.empty() && !named.val.empty())
    note("skipping {}, as --val is given", named.val[0]);
  if (!given.val.empty()) named.val = given.val;
  return named;
}

template <typename Take>
void read_range(const char* label, const TokenStream& tokens, int64_t first, int64_t end,
                const Take& take) {
  Progress progress(label);
  std::vector<int32_t> block;
  for (int64_t at = first; at < end; at += std::ssize(block)) {
    block.resize(std::min(kMiB / 4, end - at));
    tokens.read(at, block);
    take(block);
    progress.update(static_cast<double>(at - first) / static_cast<double>(end - first));
  }
}

}  // namespace

PrepareSummary import_tokens(const PrepareOptions& options, const std::vector<Input>& inputs,
                             const std::vector<Input>& val_inputs) {
  refuse_text_options(options);
  const SplitPaths paths = choose_splits(inputs, val_inputs);
  std::optional<int64_t> id_bytes;
  if (options.read.format == InputFormat::uint16) id_bytes = 2;
  if (options.read.format == InputFormat::uint32) id_bytes = 4;
  TokenStream train = open_named_shards(paths.train, id_bytes);
  TokenStream val = paths.val.empty() ? train : open_named_shards(paths.val, id_bytes);
  if (train.empty()) fail_input("{} holds no tokens; give more", options.inputs.at(0));
  if (train.has_conversations() || val.has_conversations()) {
    fail_input("{} holds conversations that are prepared already; give its folder as --data",
               options.inputs.at(0));
  }
  const int64_t held_out = paths.val.empty() ? std::min(train.size() / 20, kMostHeldOutTokens) : 0;
  note("copying token ids: {} file(s) to train on, and {} to validate on", paths.train.size(),
       paths.val.empty() ? "their end" : std::to_string(paths.val.size()));

  std::optional<Tokenizer> tokenizer = options.tokenizer;
  const std::string beside = join_path(parent_folder(paths.train[0]), kTokenizerName);
  if (!tokenizer && path_exists(beside)) {
    note("taking {} as their tokenizer", beside);
    tokenizer = Tokenizer::from_folder(parent_folder(beside));
  }
  PrepareSummary summary{.vocab = tokenizer ? tokenizer->vocab_size() : 0};
  for (TokenStream* tokens : {&train, &val}) {
    tokens->limit_ids(tokenizer ? summary.vocab : kMaxVocab,
                      "name their own tokenizer with --tokenizer, and check the size of the ids");
    if (tokenizer || (tokens == &val && paths.val.empty())) continue;
    read_range("finding the largest id", *tokens, 0, tokens->size(), [&](const auto& ids) {
      summary.vocab = std::max<int64_t>(summary.vocab, std::ranges::max(ids) + 1);
    });
  }

  const Destination destination(options);
  const auto copy = [&](const char* split, const TokenStream& tokens, int64_t first, int64_t end) {
    ShardWriter shards = destination.writer(split, summary.vocab);
    read_range("copying", tokens, first, end, [&](const std::vector<int32_t>& ids) {
      shards.write(ids);
      if (!tokenizer) return;
      for (const int32_t id : ids) {
        summary.documents += id == tokenizer->bos() ? 1 : 0;
        summary.text_bytes += tokenizer->is_special(id) ? 0 : std::ssize(tokenizer->token(id));
      }
    });
    shards.close();
    return shards;
  };
  const int64_t val_first = paths.val.empty() ? train.size() - held_out : 0;
  const int64_t val_end =
      std::min(val.size(), val_first + options.val_tokens.value_or(val.size()) + 1);
  ShardWriter train_shards = copy("train", train, 0, train.size() - held_out);
  ShardWriter val_shards = copy("val", val, val_first, val_end);
  summary.train_tokens = train_shards.size();
  summary.val_tokens = val_shards.size();
  destination.publish(tokenizer, train_shards, val_shards);
  return summary;
}

}  // namespace stoker
