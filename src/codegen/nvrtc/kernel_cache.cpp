#include "codegen/nvrtc/kernel_cache.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>
#include <string_view>

#include "core/arithmetic.h"
#include "core/checksum.h"
#include "core/error.h"
#include "core/files.h"

namespace stoker::codegen {
namespace {

constexpr uint64_t kFormatVersion = 1;
constexpr int64_t kLargestEntry = 256 * kMiB;

// An entry is this, then the code, then the report.
struct EntryHeader {
  uint64_t checksum;  // of all that follows it
  uint64_t format_version;
  uint64_t key;
  uint64_t is_ptx;
  uint64_t code_size;
};

uint64_t checksum_of(std::string_view entry) {
  return checksum(entry.substr(sizeof(EntryHeader::checksum)));
}

std::string encode(uint64_t key, const KernelBinary& binary) {
  const EntryHeader header{0, kFormatVersion, key, binary.is_ptx, binary.code.size()};
  std::string entry(reinterpret_cast<const char*>(&header), sizeof(header));
  entry += binary.code;
  entry += binary.report;
  const uint64_t sum = checksum_of(entry);
  std::memcpy(entry.data(), &sum, sizeof(sum));
  return entry;
}

std::optional<KernelBinary> decode(uint64_t key, std::string_view entry) {
  EntryHeader header{};
  if (entry.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, entry.data(), sizeof(header));
  const std::string_view body = entry.substr(sizeof(header));
  if (header.checksum != checksum_of(entry) || header.format_version != kFormatVersion ||
      header.key != key || header.code_size > body.size()) {
    return std::nullopt;
  }
  return KernelBinary{std::string(body.substr(0, header.code_size)), header.is_ptx != 0,
                      std::string(body.substr(header.code_size)), true};
}

}  // namespace

std::string KernelCache::path_of(uint64_t key) const {
  return join_path(folder_, to_hex(key) + ".kernel");
}

std::optional<KernelBinary> KernelCache::load(uint64_t key) const {
  const std::string path = path_of(key);
  if (!is_regular_file(path)) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);  // for prune(), as access times are often not kept
  try {
    return decode(key, read_file(path, kLargestEntry));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// Unlike AtomicFile, each writer has its own partial file, and none waits for the disk: the
// checksum catches what a power cut leaves.
bool KernelCache::store(uint64_t key, const KernelBinary& binary) const {
  try {
    make_folder(folder_);
  } catch (const std::runtime_error&) {
    return false;
  }
  const std::string path = path_of(key);
  const std::string partial = fmt::format("{}.{:x}.partial", path, std::random_device()());
  std::ofstream file(partial, std::ios::binary);
  file << encode(key, binary);
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) return true;
  std::remove(partial.c_str());
  return false;
}

void KernelCache::prune(int64_t most_bytes) const try {
  constexpr int64_t kBlock = 4096;
  struct Entry {
    time_t used;
    int64_t bytes;
    std::string path;
  };
  std::vector<Entry> entries;
  int64_t total = 0;
  const std::string pattern = std::string(to_hex(0).size(), '?') + ".kernel*";  // partial ones too
  for (const std::string& name : list_folder(folder_)) {
    std::string path = join_path(folder_, name);
    struct stat facts{};
    if (fnmatch(pattern.c_str(), name.c_str(), 0) != 0 || lstat(path.c_str(), &facts) != 0)
      continue;
    entries.push_back({facts.st_mtime, round_up(facts.st_size, kBlock), std::move(path)});
    total += entries.back().bytes;
  }
  if (total <= most_bytes) return;
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total <= most_bytes / 4 * 3) break;
    std::remove(entry.path.c_str());
    total -= entry.bytes;
  }
} catch (const InputError&) {  // NOLINT(bugprone-empty-catch): no folder, so nothing to remove
}

}  // namespace stoker::codegen
