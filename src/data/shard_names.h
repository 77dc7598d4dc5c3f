#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stoker {

// `unclear` is for a name such as medieval.bin, which has "val" only inside a word.
enum class ShardRole : uint8_t { none, train, val, unclear };

// The split that a .bin or .npy file's name gives it. Of two whole words, the later decides.
ShardRole shard_role(const std::string& name);

struct SplitPaths {
  std::vector<std::string> train;
  std::vector<std::string> val;
  std::vector<std::string> neither;
};

// Keeps their order. Throws InputError for a name that stays unclear beside the others.
SplitPaths sort_into_splits(const std::vector<std::string>& paths);

}  // namespace stoker
