#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "data/tokenizer/library.h"
#include "data/tokenizer/spec.h"
#include "data/tokenizer/splitter.h"
#include "data/tokenizer/word_table.h"

namespace stoker {

// A tokenizer's description with the indexes that encoding needs.
class BpeModel {
 public:
  explicit BpeModel(TokenizerSpec spec);

  const TokenizerSpec& spec() const { return spec_; }
  const Splitter& splitter() const { return splitter_; }
  const LibraryTokenizer& library() const { return library_; }
  bool is_special(int32_t id) const { return special_[id]; }

  // The index of the merge of two tokens, or a negative number.
  int32_t rank(int32_t left, int32_t right) const { return ranks_[slot_of(left, right)].rank; }

  // The token that stands for a whole word under ignore_merges, or kNoToken.
  int32_t whole_word(std::string_view word) const;

  // Whether any added token can be found in text.
  bool has_ordinary_added() const { return has_ordinary_added_; }

  // The longest added token that `text` starts with, or null.
  const AddedToken* added_at(std::string_view text, bool normalized) const;

 private:
  struct RankSlot {
    int32_t left = kNoToken;
    int32_t right = kNoToken;
    int32_t rank = -1;
  };

  size_t slot_of(int32_t left, int32_t right) const {
    const uint64_t pair = static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
    for (size_t probe = pair * 0x9E3779B97F4A7C15 >> 32;; ++probe) {
      const size_t at = probe & (ranks_.size() - 1);
      const RankSlot& slot = ranks_[at];
      if (slot.rank < 0 || (slot.left == left && slot.right == right)) return at;
    }
  }

  TokenizerSpec spec_;
  LibraryTokenizer library_{spec_};
  Splitter splitter_;
  std::vector<bool> special_;
  std::vector<RankSlot> ranks_;
  WordTable whole_words_;
  std::vector<int32_t> whole_word_ids_;
  std::array<std::vector<AddedToken>, 256> added_by_first_byte_;  // longest first
  bool has_ordinary_added_ = false;
};

}  // namespace stoker
