#include "data/shards.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "core/token_marks.h"

namespace stoker {
namespace {

// Returns how many of the ids come before the first that is `vocab` or more.
template <typename Id, uint64_t kAllowedMarks = 0>
size_t widen(const char* ids, std::span<int32_t> tokens, uint64_t vocab) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    Id id = 0;
    std::memcpy(&id, ids + i * sizeof(Id), sizeof(Id));
    if ((id & ~kAllowedMarks) >= vocab) return i;
    tokens[i] = static_cast<int32_t>(id);
  }
  return tokens.size();
}

template <typename Id>
void narrow(std::span<const int32_t> tokens, std::string& bytes) {
  const size_t start = bytes.size();
  bytes.resize(start + tokens.size() * sizeof(Id));
  char* ids = bytes.data() + start;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const auto id = static_cast<Id>(tokens[i]);
    std::memcpy(ids + i * sizeof(Id), &id, sizeof(Id));
  }
}

[[noreturn]] void fail_on_id(const ShardFile& file, int64_t position, const char* stored,
                             int64_t vocab, const char* fix) {
  int64_t id = 0;
  std::memcpy(&id, stored, file.layout().token_bytes);
  if (file.layout().token_bytes == 4) id = static_cast<int32_t>(id);
  if (file.layout().marked) id = id_of(static_cast<int32_t>(id));
  if (id < 0) {
    fail_input("{}: the token at position {} has id {}; take padding and masks out of the ids",
               file.path(), position, id);
  }
  fail_input("{}: the token at position {} has id {}, past the vocabulary of {}; {}", file.path(),
             position, id, vocab, fix);
}

void warn_if_it_ends_in_zeros(const ShardFile& file) {
  std::string end(1024, '\0');
  if (file.layout().bytes() < std::ssize(end)) return;
  file.read(file.layout().bytes() - std::ssize(end), end);
  if (end.find_first_not_of('\0') != std::string::npos) return;
  note("warning: {} ends in a long run of id 0, as a broken copy does; compare it with its source",
       file.path());
}

// These bound the hash's reading, however much data there is.
constexpr int64_t kMostBytesHashed = 256 * kMiB;
constexpr int64_t kSamples = 4096;
constexpr int64_t kSampleBytes = 4096;

struct Piece {
  const ShardFile* file;
  int64_t offset;
  int64_t size;
};

void add_whole(const ShardFile& file, std::vector<Piece>& pieces) {
  const int64_t bytes = file.layout().bytes();
  for (int64_t at = 0; at < bytes; at += kCheckedBlockBytes) {
    pieces.push_back({&file, at, std::min(kCheckedBlockBytes, bytes - at)});
  }
}

// Both ends, and evenly between them at most `spacing` apart.
void add_samples(const ShardFile& file, int64_t spacing, std::vector<Piece>& pieces) {
  const int64_t last = file.layout().bytes() - kSampleBytes;
  const int64_t gaps = ceil_div(last, spacing);
  for (int64_t i = 0; i <= gaps; ++i) pieces.push_back({&file, last * i / gaps, kSampleBytes});
}

}  // namespace

TokenStream::TokenStream(const std::vector<std::string>& paths, const ShardOptions& options) {
  const std::vector<ShardLayout> layouts = find_layouts(paths, options.bare_id_bytes);
  for (size_t i = 0; i < paths.size(); ++i) {
    if (layouts[i].tokens == 0) continue;
    const auto sums = options.checksums.find(file_name(paths[i]));
    shards_.push_back({std::make_shared<const ShardFile>(
                           paths[i], layouts[i],
                           sums == options.checksums.end() ? BlockChecksums() : sums->second),
                       size_});
    size_ += layouts[i].tokens;
  }
}

void TokenStream::append(const TokenStream& other) {
  for (const Shard& shard : other.shards_) shards_.push_back({shard.file, size_ + shard.first});
  size_ += other.size_;
}

TokenStream TokenStream::part(int64_t first, int64_t count) const {
  TokenStream part = *this;
  std::erase_if(part.shards_, [&](const Shard& shard) {
    return shard.first < first || shard.first >= first + count;
  });
  for (Shard& shard : part.shards_) shard.first -= first;
  part.size_ = count;
  return part;
}

void TokenStream::limit_ids(int64_t vocab, const char* fix) {
  vocab_fix_ = fix;
  vocab_ = std::min<int64_t>(vocab, std::numeric_limits<int32_t>::max());
  std::vector<int32_t> block(1 << 16);
  const int64_t end = std::min(size_, 64 * kMiB);
  for (int64_t first = 0; first < end; first += std::ssize(block)) {
    read(first, std::span(block).first(std::min(std::ssize(block), end - first)));
  }
}

void TokenStream::look_for_damage(std::chrono::steady_clock::time_point deadline) const {
  int64_t blocks_owed = 128 * kMiB / kCheckedBlockBytes;
  for (const Shard& shard : shards_) {
    if (shard.file->checked_blocks() == 0) warn_if_it_ends_in_zeros(*shard.file);
    for (int64_t block = 0; block < shard.file->checked_blocks(); ++block) {
      if (--blocks_owed < 0 && std::chrono::steady_clock::now() > deadline) return;
      char byte = 0;
      shard.file->read(block * kCheckedBlockBytes, {&byte, 1});
    }
  }
}

bool TokenStream::has_conversations() const {
  return std::ranges::any_of(shards_, [](const Shard& one) { return one.file->layout().marked; });
}

void TokenStream::read(int64_t first, std::span<int32_t> tokens) const {
  read_marked(first, tokens);
  if (has_conversations()) std::ranges::transform(tokens, tokens.begin(), id_of);
}

void TokenStream::read_marked(int64_t first, std::span<int32_t> tokens) const {
  if (empty()) fail_run("there are no tokens to read");
  std::string ids;
  while (!tokens.empty()) {
    first %= size_;
    const Shard& shard = *--std::ranges::upper_bound(shards_, first, {}, &Shard::first);
    const int64_t width = shard.file->layout().token_bytes;
    const int64_t offset = first - shard.first;
    const auto part =
        tokens.first(std::min(std::ssize(tokens), shard.file->layout().tokens - offset));
    ids.resize(part.size() * width);
    shard.file->read(offset * width, ids);
    const auto convert = shard.file->layout().marked ? widen<uint32_t, kMarks>
                         : width == 2                ? widen<uint16_t>
                         : width == 4                ? widen<uint32_t>
                         : width == 8                ? widen<uint64_t>
                                                     : widen<uint8_t>;
    const auto sound = static_cast<int64_t>(convert(ids.data(), part, vocab_));
    if (sound < std::ssize(part))
      fail_on_id(*shard.file, offset + sound, &ids[sound * width], vocab_, vocab_fix_);
    first += sound;
    tokens = tokens.subspan(sound);
  }
}

uint64_t TokenStream::hash() const {
  int64_t total = 0;
  for (const Shard& shard : shards_) total += shard.file->layout().bytes();
  const bool sampled = total > kMostBytesHashed;

  Checksum sum;
  std::vector<Piece> pieces;
  for (const Shard& shard : shards_) {
    sum.add_number(shard.file->layout().tokens);
    if (sampled && shard.file->layout().bytes() > kSampleBytes) {
      add_samples(*shard.file, total / kSamples, pieces);
    } else {
      add_whole(*shard.file, pieces);
    }
  }
  if (sampled) {
    // On a cold disk, the reads would wait one after another.
    for (const auto& [file, offset, size] : pieces) file->prefetch(offset, size);
  }
  std::string bytes;
  for (const auto& [file, offset, size] : pieces) {
    bytes.resize(size);
    file->read_unchecked(offset, bytes);
    sum.add(bytes);
  }
  return sum.value();
}

ShardWriter::ShardWriter(std::string prefix, int64_t vocab, int64_t shard_tokens, bool marked)
    : prefix_(std::move(prefix)),
      token_bytes_(marked || vocab > 65536 ? 4 : 2),
      shard_tokens_(shard_tokens),
      marked_(marked) {}

void ShardWriter::write(std::span<const int32_t> tokens) {
  while (!tokens.empty()) {
    if (!open_) {
      paths_.push_back(fmt::format("{}_{:06}.bin", prefix_, paths_.size()));
      checksums_.emplace_back();
      files_.push_back(std::make_unique<AtomicFile>(paths_.back()));
      files_.back()->write(shard_header({0, token_bytes_}));
      open_ = true;
    }
    const int64_t room = shard_tokens_ - size_ % shard_tokens_;
    const auto part = tokens.first(std::min({std::ssize(tokens), room, kMiB}));
    token_bytes_ == 2 ? narrow<uint16_t>(part, buffer_) : narrow<uint32_t>(part, buffer_);
    size_ += std::ssize(part);
    tokens = tokens.subspan(part.size());
    if (std::ssize(buffer_) >= kMiB)
      flush(std::ssize(buffer_) / kCheckedBlockBytes * kCheckedBlockBytes);
    if (std::ssize(part) == room) close();
  }
}

void ShardWriter::flush(int64_t bytes) {
  const std::string_view ready = std::string_view(buffer_).substr(0, bytes);
  for (int64_t at = 0; at < bytes; at += kCheckedBlockBytes) {
    checksums_.back().push_back(block_checksum(ready.substr(at, kCheckedBlockBytes)));
  }
  files_.back()->write(ready);
  buffer_.erase(0, bytes);
}

void ShardWriter::close() {
  if (!std::exchange(open_, false)) return;
  flush(std::ssize(buffer_));
  AtomicFile& file = *files_.back();
  const std::string header = shard_header(
      {(file.size() - kShardHeaderBytes) / token_bytes_, token_bytes_, kShardHeaderBytes, marked_});
  file.write_at(0, header.data(), std::ssize(header));
  file.close();
}

void ShardWriter::commit() {
  close();
  for (const auto& file : files_) file->commit();
}

}  // namespace stoker
