#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "data/tokenizer/model.h"

namespace stoker {

// One thread's means of encoding: scratch space and a bounded cache of the words it has met.
class Encoder {
 public:
  explicit Encoder(const BpeModel& model) : model_(&model) {}

  // Appends to `ids`. The text must be valid UTF-8, and under 2 GiB.
  void encode(std::string_view text, std::vector<int32_t>& ids, EncodeOptions options = {});

  // How many bytes were left out because the vocabulary has no token for them.
  int64_t dropped_bytes() const { return dropped_bytes_; }

 private:
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
  };

  void encode_around_added(std::string_view text, bool normalized, std::vector<int32_t>& ids);
  void encode_words(std::string_view text, std::vector<int32_t>& ids);
  void merge_word(std::string_view word, std::vector<int32_t>& ids);
  void offer_merge(int32_t position);

  const BpeModel* model_;
  bool finds_specials_ = false;
  std::vector<std::string_view> words_;
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> offers_;  // a heap of rank << 32 | position
  WordTable cached_words_;
  std::vector<int32_t> cached_ids_;
  std::vector<uint32_t> cached_ends_{0};
  int64_t dropped_bytes_ = 0;
};

}  // namespace stoker
