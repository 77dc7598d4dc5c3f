#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace stoker {

// Opens the tokens of a text in cache_folder(), and prepares them first if they are missing, stale
// or damaged. The other arguments are those of Dataset::open.
Dataset open_text(const std::vector<std::string>& paths, const std::optional<Tokenizer>& tokenizer,
                  std::optional<int64_t> vocab);

}  // namespace stoker
