#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "data/conversation_rows.h"
#include "data/dataset.h"

namespace stoker {

enum class RowOrder : uint8_t { shuffled, sequential };

// Maps a row number to its tokens and keeps no state, so batches depend on neither the micro-batch
// nor the number of ranks, and a resume needs one integer. Any thread may read.
//
// In sequential order, row r is tokens r*T to r*T + T of the split repeated end to end, so each
// token is a target once an epoch however short the split is. Shuffled order permutes each epoch's
// rows. Packed rows share no token with the next. In a mixture, each source gives its own rows in
// that way, and goes through its epochs at its own pace. Conversations have the rows of
// ConversationRows, and their tokens keep their marks.
class Loader {
 public:
  Loader(Split split, int64_t context, RowOrder order, uint64_t seed = 0);

  // Writes the T + 1 tokens of a row; `row` counts on through the epochs.
  void read_row(int64_t row, std::span<int32_t> tokens) const;

  // Writes consecutive rows as two (rows, T) matrices, the targets one token ahead of the inputs.
  void read_batch(int64_t first_row, std::span<int32_t> inputs, std::span<int32_t> targets) const;

  // The rows that fit before the split's end: 0 when it has no more than T tokens.
  int64_t full_rows() const;

  // The targets that one evaluation in sequential order scores: those of the full rows, or, when
  // there is none, the split's size less one, at the start of row 0.
  int64_t scored_targets() const;

  // How many epochs the first `rows` rows make.
  double epochs(int64_t rows) const;

 private:
  struct Source {
    TokenStream tokens;
    std::shared_ptr<const ConversationRows> conversations;  // null for text
  };

  int64_t first_token(int64_t row, int64_t tokens) const;

  TokenStream tokens_;
  int64_t context_;
  int64_t stride_;
  RowOrder order_;
  uint64_t seed_;
  std::optional<RowDealer> dealer_;
  std::vector<Source> sources_;
};

}  // namespace stoker
