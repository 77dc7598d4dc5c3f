#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/tokenizer.h"

// The tasks of CORE, from a copy of nanochat's evaluation bundle.
namespace stoker {

// A text whose last `scored` tokens are the answer.
struct Candidate {
  std::vector<int32_t> tokens;
  int64_t scored = 0;
};

struct CoreQuestion {
  std::vector<Candidate> candidates;
  int64_t right = 0;
};

struct CoreTask {
  std::string name;   // letters, digits and underscores
  double chance = 0;  // the share that guessing gets right
  // A question then has one candidate, and each token of its answer must be the likeliest.
  // Otherwise the candidate whose answer has the lowest mean loss is picked.
  bool is_completion = false;
  std::vector<CoreQuestion> questions;
};

// `most_questions` of each task, or with 0 all. Throws InputError, naming the file and the line.
std::vector<CoreTask> load_core_tasks(const std::string& path,
                                      const std::optional<Tokenizer>& tokenizer, int64_t vocab,
                                      int64_t most_questions);

}  // namespace stoker
