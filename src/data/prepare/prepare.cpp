#include "data/prepare/prepare.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "data/file_kinds.h"
#include "data/prepare/conversations.h"
#include "data/prepare/corpus.h"
#include "data/prepare/destination.h"
#include "data/prepare/listing.h"
#include "data/prepare/packer.h"
#include "data/prepare/token_import.h"
#include "data/prepare/worker_ring.h"
#include "data/tokenizer/encoder.h"

namespace stoker {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 4;

void check_options(const PrepareOptions& options) {
  const auto check = [](const char* flag, std::optional<int64_t> value, int64_t low, int64_t high) {
    if (value && *value < low) fail_input("{} must be at least {}, not {}", flag, low, *value);
    if (value && *value > high) fail_input("{} must be at most {}, not {}", flag, high, *value);
  };
  const int64_t specials = std::max<int64_t>(std::ssize(options.special_tokens), 1);
  check("--vocab (256 bytes and the special tokens)", options.vocab, 256 + specials, kMaxVocab);
  check("--tokenizer-chars", options.tokenizer_chars, 1, kUnlimited);
  check("--tokenizer-document-chars", options.tokenizer_document_chars, 1, kUnlimited);
  check("--pack", options.packed_context, 1, kMiB);
  check("--val-tokens", options.val_tokens, options.packed_context.value_or(1), kUnlimited);
  check("--shard-tokens", options.shard_tokens, 1, std::numeric_limits<int32_t>::max());
  check("--threads", options.threads, 1, 1024);
  if (options.read.separator == "") fail_input("--separator is empty; give its text");
  if (std::ranges::count(options.inputs, "-") + std::ranges::count(options.val_inputs, "-") > 1) {
    fail_input("standard input (-) can be read only once; give the other input as a file");
  }
  if (options.out.empty()) fail_input("--out is empty; name a folder");
  if (options.tokenizer && (options.vocab || !options.special_tokens.empty() ||
                            options.tokenizer_chars || options.tokenizer_document_chars)) {
    fail_input(
        "--vocab, --special and the --tokenizer-*chars options train a tokenizer; leave out either "
        "them or --tokenizer");
  }
  TokenizerSpec trial = byte_alphabet();
  for (const std::string& special : options.special_tokens) add_special_token(trial, special);
}

struct BatchEncoder {
  struct Piece {
    size_t end;  // in `ids`
    bool starts_document;
  };

  void run(const std::vector<Passage>& batch) {
    ids.clear();
    pieces.clear();
    dropped_bytes = -encoder.dropped_bytes();
    for (const Passage& passage : batch) {
      if (passage.starts_document) ids.push_back(bos);
      encoder.encode(passage.text, ids, {.continues = !passage.starts_document});
      if (passage.ends_document && end) ids.push_back(*end);
      pieces.push_back({ids.size(), passage.starts_document});
    }
    dropped_bytes += encoder.dropped_bytes();
  }

  Encoder encoder;
  int32_t bos;
  std::optional<int32_t> end;
  std::vector<int32_t> ids;
  std::vector<Piece> pieces;
  int64_t dropped_bytes = 0;
};

// Takes one split's passages through the encoders and the packer into shards.
class SplitWriter {
 public:
  SplitWriter(ShardWriter shards, std::optional<int64_t> most_targets,
              const PrepareOptions& options, const Tokenizer& tokenizer, int64_t threads)
      : shards_(std::move(shards)),
        most_tokens_(most_targets.value_or(kUnlimited) + 1),
        ring_(threads, {Encoder(tokenizer.model()), tokenizer.bos(), tokenizer.end()},
              [this](const BatchEncoder& batch) { collect(batch); }) {
    if (const auto context = options.packed_context) {
      most_tokens_ = (most_tokens_ - 1) / *context * (*context + 1);
      packer_.emplace(*context + 1, [this](std::span<const int32_t> row) { store(row); });
    }
  }

  void add(Passage passage) {
    if (shards_.size() < most_tokens_) ring_.add(std::move(passage));
  }

  ShardWriter& finish() {
    ring_.finish();
    if (packer_) packer_->finish();
    shards_.close();
    return shards_;
  }

  int64_t dropped_bytes() const { return dropped_bytes_; }

 private:
  void collect(const BatchEncoder& batch) {
    dropped_bytes_ += batch.dropped_bytes;
    if (!packer_) return store(batch.ids);
    size_t begin = 0;
    for (const auto& [end, starts_document] : batch.pieces) {
      packer_->add(std::span(batch.ids).subspan(begin, end - begin), starts_document);
      begin = end;
    }
  }

  void store(std::span<const int32_t> tokens) {
    shards_.write(tokens.first(std::min(std::ssize(tokens), most_tokens_ - shards_.size())));
  }

  ShardWriter shards_;
  int64_t most_tokens_;
  int64_t dropped_bytes_ = 0;
  std::optional<BestFitPacker> packer_;
  WorkerRing<BatchEncoder> ring_;
};

PrepareSummary tokenize(const PrepareOptions& options, Corpus& corpus) {
  const Destination destination(options);
  const Tokenizer tokenizer = options.tokenizer ? *options.tokenizer : corpus.train_tokenizer();
  SplitWriter train(destination.writer("train", tokenizer.vocab_size()), std::nullopt, options,
                    tokenizer, corpus.threads());
  SplitWriter val(destination.writer("val", tokenizer.vocab_size()), options.val_tokens, options,
                  tokenizer, corpus.threads());
  PrepareSummary summary{.vocab = tokenizer.vocab_size()};
  const auto into = [&](SplitWriter& split) {
    return [&summary, &split](Passage passage) {
      summary.documents += passage.starts_document ? 1 : 0;
      summary.text_bytes += std::ssize(passage.text);
      split.add(std::move(passage));
    };
  };
  corpus.read(tokenizer, into(train), into(val));
  ShardWriter& train_shards = train.finish();
  ShardWriter& val_shards = val.finish();
  summary.train_tokens = train_shards.size();
  summary.val_tokens = val_shards.size();

  if (summary.train_tokens == 0 || summary.text_bytes == 0) {
    fail_input("{} holds {}; give more text", options.inputs.at(0),
               summary.text_bytes > 0 && options.packed_context ? "too little for one packed row"
                                                                : "no text");
  }
  if (summary.val_tokens < 2) note("warning: there is too little validation text to score");
  if (const int64_t dropped = train.dropped_bytes() + val.dropped_bytes(); dropped > 0) {
    note("warning: left out {} byte(s) that the tokenizer has no token for", dropped);
  }
  destination.publish(tokenizer, train_shards, val_shards);
  return summary;
}

// A pipe cannot be read again, and among files of several kinds some may be text.
bool are_files_of_one_kind(const std::vector<Input>& inputs) {
  return std::ranges::all_of(inputs, [&](const Input& input) {
    return input.size() >= 0 && extension_of(input.path()) == extension_of(inputs[0].path());
  });
}

}  // namespace

void apply_autoresearch_recipe(PrepareOptions& options) {
  const auto fill = [](std::optional<int64_t>& option, int64_t value) {
    option = option.value_or(value);
  };
  if (!options.tokenizer) {
    fill(options.vocab, 8192);
    fill(options.tokenizer_chars, 1'000'000'000);
    fill(options.tokenizer_document_chars, 10'000);
    if (options.special_tokens.empty()) {
      options.special_tokens = {"<|reserved_0|>", "<|reserved_1|>", "<|reserved_2|>",
                                "<|reserved_3|>"};
    }
  }
  fill(options.packed_context, 2048);
  fill(options.val_tokens, 20'971'520);
  options.lossy_bytes = true;
}

std::vector<std::pair<const char*, int64_t>> PrepareSummary::counts() const {
  return {{"documents", documents},
          {"text_bytes", text_bytes},
          {"vocab", vocab},
          {"train_tokens", train_tokens},
          {"val_tokens", val_tokens}};
}

PrepareSummary prepare(const PrepareOptions& options) {
  check_options(options);
  std::vector<Input> val_inputs = list_inputs(
      options.val_inputs.empty() ? own_validation_splits(options.inputs) : options.val_inputs,
      "validation");
  std::vector<Input> inputs = list_inputs(options.inputs);
  drop_validation_files(inputs, val_inputs);
  if (options.read.conversations) {
    return prepare_conversations(options, std::move(inputs), std::move(val_inputs));
  }
  const InputFormat format = options.read.format;
  if (format == InputFormat::uint16 || format == InputFormat::uint32) {
    return import_tokens(options, inputs, val_inputs);
  }
  if (const auto files = token_files_alone(inputs);
      format == InputFormat::by_name && !files.empty()) {
    return import_tokens(options, files, val_inputs);
  }
  const bool may_start_again = are_files_of_one_kind(inputs);
  try {
    Corpus corpus(options, std::move(inputs), std::move(val_inputs));
    return tokenize(options, corpus);
  } catch (const HoldsConversations&) {
    if (!may_start_again) throw;
  }
  PrepareOptions as_chat = options;
  as_chat.read.conversations = true;
  return prepare(as_chat);
}

}  // namespace stoker
