#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace stoker {

// A stream of conversations as rows of T + 1 tokens. A row takes whole conversations, in order, for
// as long as they fit, and then padding. One that is longer than a row loses its end.
class ConversationRows {
 public:
  struct Counts {
    int64_t conversations = 0;
    int64_t cut = 0;
    int64_t left_out = 0;  // no answer was left
    int64_t answer_tokens = 0;
  };

  // Reads the whole stream. Throws InputError when no answer fits a row.
  ConversationRows(TokenStream tokens, int64_t context);

  int64_t size() const { return std::ssize(rows_); }
  const Counts& counts() const { return counts_; }

  // The tokens keep their marks.
  void read(int64_t row, std::span<int32_t> tokens) const;

 private:
  struct Stretch {
    int64_t first = 0;
    int64_t count = 0;
  };

  void place(Stretch conversation, int64_t answer_tokens);

  TokenStream tokens_;
  int64_t row_tokens_;
  std::vector<Stretch> rows_;
  Counts counts_;
};

// Logs how a split's conversations fill their rows, how many epochs `rows_read` rows make unless
// that is 0, and what is lost. `which` stands for the split.
void describe_conversations(const Split& split, const std::string& which, int64_t context,
                            int64_t rows_read = 0);

}  // namespace stoker
