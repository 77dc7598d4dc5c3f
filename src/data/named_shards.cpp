#include "data/named_shards.h"

#include <algorithm>
#include <utility>

#include "data/manifest.h"

namespace stoker {

TokenStream open_named_shards(const std::vector<std::string>& paths,
                              std::optional<int64_t> bare_id_bytes) {
  TokenStream tokens;
  for (auto first = paths.begin(); first != paths.end();) {
    const std::string folder = parent_folder(*first);
    const auto end = std::find_if(
        first, paths.end(), [&](const std::string& path) { return parent_folder(path) != folder; });
    ShardOptions options{.bare_id_bytes = bare_id_bytes};
    if (std::optional<Manifest> manifest = read_manifest(folder); manifest && manifest->complete) {
      options.checksums = std::move(manifest->shard_checksums);
    }
    tokens.append(TokenStream(std::vector<std::string>(first, end), options));
    first = end;
  }
  return tokens;
}

}  // namespace stoker
