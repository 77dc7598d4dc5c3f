#pragma once

#include <string>
#include <vector>

#include "data/prepare/passages.h"
#include "data/prepare/prepare.h"

namespace stoker {

int64_t worker_threads(const PrepareOptions& options);

// The text of one `prepare`, divided into training and validation passages.
class Corpus {
 public:
  Corpus(const PrepareOptions& options, std::vector<Input> inputs, std::vector<Input> val_inputs);

  // Trains a tokenizer on the start of the training text.
  Tokenizer train_tokenizer();

  // Reads everything: all training passages, then all validation ones.
  void read(const Tokenizer& tokenizer, const PassageSink& train, const PassageSink& val);

  int64_t threads() const { return worker_threads(options_); }

 private:
  void read_passages(const char* label, std::vector<Input>& inputs, const ReadOptions& how,
                     const Tokenizer* tokenizer, const PassageSink& sink);
  bool holds_out() const { return options_.val_inputs.empty() && val_inputs_.empty(); }
  void warn_of_findings() const;
  void read_training(const char* label, const ReadOptions& how, const Tokenizer* tokenizer,
                     const PassageSink& train, const PassageSink& held_out);

  const PrepareOptions& options_;
  std::vector<Input> val_inputs_;
  std::vector<Input> inputs_;
  Findings findings_;
};

}  // namespace stoker
