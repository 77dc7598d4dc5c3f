#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "data/tokenizer.h"

namespace stoker {

inline constexpr int64_t kLongestPassage = 1 << 17;

// A document, or a part of one that can be tokenized alone.
struct Passage {
  std::string text;
  bool starts_document = false;
  bool ends_document = false;
};

using PassageSink = std::function<void(Passage)>;

// The last place at or before `limit` where the text can be cut without changing its tokens: the
// end of a word, confirmed with the tokenizer if there is one.
std::optional<size_t> find_word_end(std::string_view text, size_t limit,
                                    const Tokenizer* tokenizer);

// Cuts long documents into passages, at places that do not depend on how the text arrives.
class PassageCutter {
 public:
  PassageCutter(const Tokenizer* tokenizer, PassageSink sink);

  void add(std::string_view text, bool ends_document);

 private:
  const Tokenizer* tokenizer_;
  PassageSink sink_;
  Passage pending_{.starts_document = true};
};

// Holds out the end of the text for validation: a twentieth of it, and at most 8 MiB. Counting in
// text gives every tokenizer the same share.
class HoldOut {
 public:
  HoldOut(const Tokenizer* tokenizer, PassageSink train);

  void add(Passage passage);
  void finish(const PassageSink& val);

 private:
  void release_oldest();

  const Tokenizer* tokenizer_;
  PassageSink train_;
  std::deque<Passage> held_;
  int64_t held_bytes_ = 0;
  int64_t total_bytes_ = 0;
};

}  // namespace stoker
