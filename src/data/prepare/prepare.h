#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/prepare/inputs.h"
#include "data/tokenizer.h"

namespace stoker {

// Each field is an option of `stoker prepare`, and docs/data.md has the defaults.
struct PrepareOptions {
  std::vector<std::string> inputs;
  std::vector<std::string> val_inputs;  // if none, the end of `inputs` is held out
  std::string out;
  ReadOptions read;

  std::optional<Tokenizer> tokenizer;  // if none, one is trained with the next four
  std::optional<int64_t> vocab;
  std::vector<std::string> special_tokens;
  std::optional<int64_t> tokenizer_chars;
  std::optional<int64_t> tokenizer_document_chars;

  std::optional<int64_t> packed_context;
  std::optional<int64_t> val_tokens;
  bool lossy_bytes = false;

  std::optional<int64_t> shard_tokens;
  std::optional<int64_t> threads;
  std::string source_stamp;  // for the manifest
};

// Fills in what is not yet set with the choices of karpathy/autoresearch.
void apply_autoresearch_recipe(PrepareOptions& options);

struct PrepareSummary {
  int64_t documents = 0;
  int64_t text_bytes = 0;
  int64_t vocab = 0;
  int64_t train_tokens = 0;
  int64_t val_tokens = 0;

  // By name, as the command prints them.
  std::vector<std::pair<const char*, int64_t>> counts() const;
};

// Turns text, or files of token ids, into a data folder, in bounded memory. A failure before the
// last step leaves what the folder held untouched.
PrepareSummary prepare(const PrepareOptions& options);

}  // namespace stoker
