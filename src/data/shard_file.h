#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"
#include "data/shard_layout.h"

namespace stoker {

// A checksum covers this much of a shard's ids, so that checking a row reads little more than it.
inline constexpr int64_t kCheckedBlockBytes = 1 << 18;

using BlockChecksums = std::vector<uint32_t>;

uint32_t block_checksum(std::string_view block);

// The ids of one shard, as bytes. Any thread may read. The file is not mapped, because a mapped
// file that someone cuts short kills the process.
class ShardFile {
 public:
  // `checksums` is empty, or has one for each block.
  ShardFile(std::string path, ShardLayout layout, BlockChecksums checksums = {});

  const std::string& path() const { return path_; }
  const ShardLayout& layout() const { return layout_; }
  int64_t checked_blocks() const { return std::ssize(checksums_); }

  // Throws rather than give bytes that differ from their checksum, or, without checksums, bytes of
  // a file that was written to since it was opened.
  void read(int64_t offset, std::span<char> bytes) const;

  // Returns whether the file is still as it was opened.
  bool read_unchecked(int64_t offset, std::span<char> bytes) const;

  // Starts reading from disk.
  void prefetch(int64_t offset, int64_t size) const;

 private:
  struct Stamp {
    uint64_t inode = 0;
    int64_t size = 0;
    int64_t written_ns = 0;

    bool operator==(const Stamp&) const = default;
  };

  static Stamp stamp_of(int descriptor);
  [[noreturn]] void fail_changed() const;

  std::string path_;
  ShardLayout layout_;
  BlockChecksums checksums_;
  mutable std::vector<std::atomic<bool>> found_sound_;  // by block
  Descriptor file_;  // closed when descriptors are scarce, and then opened for each read
  Stamp stamp_;
};

}  // namespace stoker
