#include "data/shard_names.h"

#include <algorithm>

#include "core/error.h"
#include "core/files.h"
#include "core/text.h"

namespace stoker {
namespace {

// Its runs of letters, in lower case.
std::vector<std::string> words_of(const std::string& name) {
  std::vector<std::string> words(1);
  for (const char letter : lower_case(name)) {
    if (letter >= 'a' && letter <= 'z') {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  return words;
}

// Whether the name differs from a training shard's as finewebval does from finewebtrain.
bool has_training_twin(const std::string& path, const std::vector<std::string>& paths) {
  for (std::string word : words_of(file_name(path))) {
    const size_t at = word.rfind("val");
    if (at == std::string::npos) continue;
    word.replace(at, 3, "train");
    for (const std::string& other : paths) {
      if (std::ranges::count(words_of(file_name(other)), word) > 0) return true;
    }
  }
  return false;
}

}  // namespace

ShardRole shard_role(const std::string& name) {
  const std::string lower = lower_case(name);
  if (!(lower.ends_with(".bin") || lower.ends_with(".npy")) || lower.starts_with('.')) {
    return ShardRole::none;
  }
  const std::vector<std::string> words = words_of(lower);
  for (auto word = words.rbegin(); word != words.rend(); ++word) {
    if (*word == "train" || *word == "training") return ShardRole::train;
    for (const char* known : {"val", "valid", "validation", "eval", "evaluation"}) {
      if (*word == known) return ShardRole::val;
    }
  }
  if (std::ranges::count(words, "test") > 0) return ShardRole::none;
  const size_t train = lower.rfind("train");
  const size_t val = lower.rfind("val");
  if (val != std::string::npos && (train == std::string::npos || val > train)) {
    return ShardRole::unclear;
  }
  return train == std::string::npos ? ShardRole::none : ShardRole::train;
}

SplitPaths sort_into_splits(const std::vector<std::string>& paths) {
  SplitPaths splits;
  for (const std::string& path : paths) {
    const ShardRole role = shard_role(file_name(path));
    if (role == ShardRole::unclear && !has_training_twin(path, paths)) {
      fail_input(
          "the name of {} does not say which split it belongs to; put train_ or val_ before it, or "
          "move it away",
          path);
    }
    (role == ShardRole::train  ? splits.train
     : role == ShardRole::none ? splits.neither
                               : splits.val)
        .push_back(path);
  }
  return splits;
}

}  // namespace stoker
