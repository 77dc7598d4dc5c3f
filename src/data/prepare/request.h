#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "data/prepare/prepare.h"

namespace stoker {

// `prepare` as the command line and Python ask for it: with names still to look up or download.
struct PrepareRequest {
  PrepareOptions options;
  std::optional<std::string> tokenizer;
  std::optional<std::string> separator;  // with escapes such as \n
  std::string format = "auto";
  std::string recipe;
  std::optional<int64_t> shards;
};

PrepareSummary prepare_as_requested(PrepareRequest request);

}  // namespace stoker
