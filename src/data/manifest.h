#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "data/shard_file.h"

namespace stoker {

inline constexpr const char* kManifestName = "prepared.json";
inline constexpr const char* kTokenizerName = "tokenizer.json";

// What `prepare` records in a data folder. A folder made by another tool has none.
struct Manifest {
  bool complete = false;                        // false while files are being replaced
  std::map<std::string, int64_t> shard_tokens;  // by file name
  int64_t packed_context = 0;
  bool lossy_bytes = false;
  std::string data_hash;
  std::string source_stamp;                               // of a cached folder's text
  std::map<std::string, BlockChecksums> shard_checksums;  // early folders have none
};

Manifest parse_manifest(std::string_view text, const std::string& name);

std::optional<Manifest> read_manifest(const std::string& folder);
void write_manifest(const std::string& folder, const Manifest& manifest);

}  // namespace stoker
