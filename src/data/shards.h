#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/files.h"
#include "data/shard_file.h"

namespace stoker {

struct ShardOptions {
  std::map<std::string, BlockChecksums> checksums;  // by file name
  std::optional<int64_t> bare_id_bytes;             // as in find_layouts
};

// Shards read as one stream. Copies share the open files, and any thread may read.
class TokenStream {
 public:
  static constexpr const char* kRaiseVocab =
      "raise model.vocab or prepare the data with this model's tokenizer";

  TokenStream() = default;
  explicit TokenStream(const std::vector<std::string>& paths, const ShardOptions& options = {});

  void append(const TokenStream& other);

  // These tokens must be whole shards.
  TokenStream part(int64_t first, int64_t count) const;

  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool has_conversations() const;

  // From now on an id of `vocab` or more is an InputError with its file and position. The first
  // 64 Mi tokens are checked at once, and the rest as they are read.
  void limit_ids(int64_t vocab, const char* fix = kRaiseVocab);

  // Checks the first 128 MiB against their checksums, and more until the deadline. The rest is
  // checked as it is read. Warns of a shard without checksums that ends as a broken copy does.
  void look_for_damage(std::chrono::steady_clock::time_point deadline) const;

  // Reads from token `first`, carrying on at the start when the stream ends.
  void read(int64_t first, std::span<int32_t> tokens) const;
  // The same, with the marks of conversations left on the ids.
  void read_marked(int64_t first, std::span<int32_t> tokens) const;

  // Depends on no name or date. Over 256 MiB, it covers the shards' sizes and even samples.
  uint64_t hash() const;

 private:
  struct Shard {
    std::shared_ptr<const ShardFile> file;
    int64_t first = 0;
  };

  std::vector<Shard> shards_;
  int64_t size_ = 0;
  int64_t vocab_ = std::numeric_limits<int32_t>::max();
  const char* vocab_fix_ = kRaiseVocab;
};

// Writes `prefix`_000000.bin and onwards. None appears under its name before commit().
class ShardWriter {
 public:
  ShardWriter(std::string prefix, int64_t vocab, int64_t shard_tokens, bool marked = false);

  void write(std::span<const int32_t> tokens);
  int64_t size() const { return size_; }

  // Puts every token on disk, so that commit() needs no more space.
  void close();
  void commit();

  const std::vector<std::string>& paths() const { return paths_; }
  const std::vector<BlockChecksums>& checksums() const { return checksums_; }  // as paths()

 private:
  void flush(int64_t bytes);

  std::string prefix_;
  int64_t token_bytes_;
  int64_t shard_tokens_;
  bool marked_;
  int64_t size_ = 0;
  std::string buffer_;
  std::vector<std::string> paths_;
  std::vector<BlockChecksums> checksums_;
  std::vector<std::unique_ptr<AtomicFile>> files_;
  bool open_ = false;
};

}  // namespace stoker
