#pragma once

#include <optional>
#include <vector>

#include "compile/graph.h"

namespace stoker {

// What a model that looks back by shifts and matches must keep so that it can go on a token at a
// time. Each history is a matrix at the start of Region::cache, with a row for each token.
class Histories {
 public:
  // Nothing for a model that mixes tokens in a way other than these and attention.
  static std::optional<Histories> of(const ir::Graph& model, int64_t context);

  bool empty() const { return kept_.empty(); }
  int64_t bytes() const { return bytes_; }  // they start as zeros
  Value ids() const { return ids_; }        // the caller writes each token here

  // The model for `count` tokens, which also writes their histories. One token takes what came
  // before from those, and more must begin the sequence. Adds what it reads and writes to `bound`.
  ir::Graph applied_to(const ir::Graph& model, int64_t count, std::vector<Value>& bound) const;

  // Makes a schedule for one token serve the one at `position`.
  void move_to(int64_t position, Graph& schedule) const;

 private:
  struct Kept {
    ir::Id node;
    Value rows;           // a shift's result, or a match's
    int64_t longest = 0;  // of a match
  };

  Value take(DType dtype, int64_t rows, int64_t cols);

  std::vector<Kept> kept_;
  Value ids_;
  int64_t bytes_ = 0;
};

}  // namespace stoker
