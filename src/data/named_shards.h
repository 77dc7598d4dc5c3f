#pragma once

#include <string>
#include <vector>

#include "data/shards.h"

namespace stoker {

// Shards that were named one by one, from any folders. Each is held to the checksums that its own
// folder records, if it does.
TokenStream open_named_shards(const std::vector<std::string>& paths,
                              std::optional<int64_t> bare_id_bytes = std::nullopt);

}  // namespace stoker
