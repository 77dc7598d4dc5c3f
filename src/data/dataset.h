#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/mixture.h"
#include "data/shard_names.h"
#include "data/shards.h"
#include "data/tokenizer.h"

namespace stoker {

// The training or the validation tokens.
struct Split {
  TokenStream tokens;
  int64_t packed_context = 0;              // T, if the tokens were packed into rows of T + 1
  std::shared_ptr<const Mixture> mixture;  // null for data from one source

  // One source of the mixture.
  Split source(size_t index) const;
};

// Everything that a run reads. Either split may be empty; a Loader refuses an empty one.
struct Dataset {
  Split train;
  Split val;
  std::optional<Tokenizer> tokenizer;

  // By id, what each target adds to the bytes of bits per byte; a target of 0 bytes adds no loss
  // either. Empty without a tokenizer.
  std::vector<int32_t> token_bytes;

  // Changes with the tokens and their packing, and not with names or dates.
  std::string hash;

  // `path` is a data folder, a mixture, or anything that `stoker prepare` reads. That is prepared
  // into cache_folder() first, with `text_tokenizer` if given, and otherwise with one trained on
  // it, of `text_vocab` tokens or the default number.
  static Dataset open(const std::string& path,
                      const std::optional<Tokenizer>& text_tokenizer = std::nullopt,
                      std::optional<int64_t> text_vocab = std::nullopt);

  // Shards named by shell patterns. An empty pattern gives an empty split.
  static Dataset open_shards(const std::string& train_pattern, const std::string& val_pattern);

  bool has_conversations() const {
    return train.tokens.has_conversations() || val.tokens.has_conversations();
  }

  // Call this with the model's vocabulary before reading; see TokenStream::limit_ids.
  void limit_ids(int64_t vocab);
};

// The one path that a pattern such as ~/data matches, or else the pattern.
std::string only_match(const std::string& pattern);

// Whether it holds shards or `prepare`'s record of them.
bool is_data_folder(const std::string& path);

std::string data_hash(const Split& train, const Split& val);

}  // namespace stoker
