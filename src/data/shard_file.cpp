#include "data/shard_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "core/checksum.h"
#include "core/error.h"
#include "data/manifest.h"

namespace stoker {
namespace {

Descriptor open_shard(const std::string& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC));
}

}  // namespace

uint32_t block_checksum(std::string_view block) { return static_cast<uint32_t>(checksum(block)); }

ShardFile::ShardFile(std::string path, ShardLayout layout, BlockChecksums checksums)
    : path_(std::move(path)),
      layout_(layout),
      checksums_(std::move(checksums)),
      found_sound_(checksums_.size()),
      file_(open_shard(path_)) {
  if (file_.number() < 0) fail_input("cannot read {}: {}", path_, std::strerror(errno));
  if (!checksums_.empty() && checked_blocks() != ceil_div(layout_.bytes(), kCheckedBlockBytes)) {
    fail_input("{} does not fit its checksums in {}; prepare the data again", path_, kManifestName);
  }
  stamp_ = stamp_of(file_.number());
  if (file_.number() > sysconf(_SC_OPEN_MAX) / 2) file_ = Descriptor();
}

ShardFile::Stamp ShardFile::stamp_of(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return {status.st_ino, status.st_size,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

void ShardFile::fail_changed() const {
  fail_run("{} was changed while it was in use; put it back as it was, and run the command again",
           path_);
}

bool ShardFile::read_unchecked(int64_t offset, std::span<char> bytes) const {
  const Descriptor reopened = file_.number() < 0 ? open_shard(path_) : Descriptor();
  const int descriptor = std::max(file_.number(), reopened.number());
  if (descriptor < 0) fail_run("cannot read {} any more: {}", path_, std::strerror(errno));
  for (offset += layout_.offset; !bytes.empty();) {
    const ssize_t got = pread(descriptor, bytes.data(), bytes.size(), offset);
    if (got == 0) fail_changed();
    if (got < 0 && errno != EINTR) fail_run("cannot read {}: {}", path_, std::strerror(errno));
    if (got < 0) continue;
    offset += got;
    bytes = bytes.subspan(got);
  }
  return stamp_of(descriptor) == stamp_;
}

void ShardFile::read(int64_t offset, std::span<char> bytes) const {
  const int64_t end = offset + std::ssize(bytes);
  const int64_t first_block = offset / kCheckedBlockBytes;
  const int64_t end_block = ceil_div(end, kCheckedBlockBytes);
  const auto is_set = [](const std::atomic<bool>& flag) { return flag.load(); };
  const bool trusted = checksums_.empty() || std::all_of(found_sound_.begin() + first_block,
                                                         found_sound_.begin() + end_block, is_set);
  if (trusted && read_unchecked(offset, bytes)) return;
  if (checksums_.empty()) fail_changed();

  // A file that was only touched, or written again with the same ids, still passes.
  thread_local std::string block;
  for (int64_t index = first_block; index < end_block; ++index) {
    const int64_t start = index * kCheckedBlockBytes;
    block.resize(std::min(kCheckedBlockBytes, layout_.bytes() - start));
    const bool untouched = read_unchecked(start, block);
    if (block_checksum(block) != checksums_[index]) {
      if (!untouched) fail_changed();
      fail_input(
          "{} is damaged: tokens {} to {} differ from their checksum; copy it again or prepare the "
          "data again. If you changed it on purpose, delete {}",
          path_, start / layout_.token_bytes, (start + std::ssize(block)) / layout_.token_bytes - 1,
          join_path(parent_folder(path_), kManifestName));
    }
    found_sound_[index] = true;
    const int64_t from = std::max(start, offset);
    block.copy(bytes.data() + (from - offset), end - from, from - start);
  }
}

void ShardFile::prefetch(int64_t offset, int64_t size) const {
  if (file_.number() < 0) return;
  posix_fadvise(file_.number(), layout_.offset + offset, size, POSIX_FADV_WILLNEED);
}

}  // namespace stoker
