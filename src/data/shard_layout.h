#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Where the ids lie in a file of tokens. Three forms are known:
// - llm.c's shard, which `prepare` writes: 256 int32 (magic, version, count), then 16- or 32-bit
// ids
// - NumPy's .npy
// - nanoGPT's train.bin and val.bin: 16-bit ids and nothing else
namespace stoker {

inline constexpr int64_t kShardHeaderBytes = 1024;

struct ShardLayout {
  int64_t tokens = 0;
  int64_t token_bytes = 0;
  int64_t offset = kShardHeaderBytes;
  bool marked = false;  // it holds conversations: 32-bit ids with core/token_marks.h's marks

  int64_t bytes() const { return tokens * token_bytes; }
};

std::string shard_header(const ShardLayout& layout);

// Checks the header in `start` against the shard's size, which is that of `start` unless given.
// `name` stands for the shard in errors.
ShardLayout parse_shard(std::string_view start, const std::string& name,
                        std::optional<int64_t> file_size = std::nullopt);

// Whether a file has one of the three forms, or is named as if it had.
bool is_token_file(const std::string& path);

// With `bare_id_bytes`, any file without a header holds ids of that size.
std::vector<ShardLayout> find_layouts(const std::vector<std::string>& paths,
                                      std::optional<int64_t> bare_id_bytes = std::nullopt);

}  // namespace stoker
