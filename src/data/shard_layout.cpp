#include "data/shard_layout.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "core/python.h"
#include "core/text.h"
#include "data/file_kinds.h"

namespace stoker {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Header {
  uint32_t magic;
  uint32_t version;
  uint32_t tokens;
};

constexpr Header kNarrow{20240520, 1, 0};
constexpr Header kWide{20240801, 7, 0};
// A version of our own, so that a reader that knows no marks refuses the shard.
constexpr uint32_t kMarkedVersion = 1001;

bool has_nanogpt_name(const std::string& path) {
  const std::string name = lower_case(file_name(path));
  return name == "train.bin" || name == "val.bin";
}

bool has_numpy_name(const std::string& path) { return lower_case(path).ends_with(".npy"); }

// Only its name says what such a file holds, so what is evidently something else is refused.
void require_16_bit_ids(std::string_view start, const std::string& path) {
  constexpr size_t kLeastToJudge = 64;
  if (start.size() < kLeastToJudge) return;
  const auto is_printable = [](uint8_t byte) {
    return byte >= ' ' || byte == '\t' || byte == '\n' || byte == '\r';
  };
  if (std::ranges::all_of(start, is_printable) &&
      repair_utf8(start).starts_with(start.substr(0, complete_utf8_prefix(start)))) {
    fail_input("{} holds text, not token ids; rename it to end in .txt", path);
  }
  for (size_t at = sizeof(Header); at + 4 <= start.size(); at += 4) {
    if (static_cast<uint8_t>(start[at + 2]) > 3 || start[at + 3] != 0) return;
  }
  fail_input(
      "{0} is not a token shard, and does not start like nanoGPT's 16-bit ids; copy it again, or "
      "name the size of its ids, as in `stoker prepare {0} --format uint32 --out FOLDER`",
      path);
}

ShardLayout bare_layout(const std::string& path, int64_t size, int64_t id_bytes) {
  if (size == 0 || size % id_bytes != 0) {
    fail_input("{} is cut short: {} bytes do not make whole {}-bit ids; copy it again", path, size,
               8 * id_bytes);
  }
  return {size / id_bytes, id_bytes, 0};
}

// Nothing for a NumPy file.
std::optional<ShardLayout> own_layout(const std::string& path,
                                      std::optional<int64_t> bare_id_bytes) {
  if (path_exists(path) && !is_regular_file(path)) {
    fail_input("{} is a folder or a pipe, and a file is needed", path);
  }
  const std::string start = first_bytes(path, kShardHeaderBytes);
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path));
  const std::optional<KnownFormat> known = recognise(start);
  if (known && known->kind == FileKind::shard) return parse_shard(start, path, size);
  if (known && known->kind != FileKind::numpy) {
    fail_input("{} is not a token shard: it is {}; {}", path, known->is, known->fix);
  }
  if (known || has_numpy_name(path)) return std::nullopt;
  if (bare_id_bytes) return bare_layout(path, size, *bare_id_bytes);
  if (!has_nanogpt_name(path)) return parse_shard(start, path, size);
  require_16_bit_ids(start, path);
  return bare_layout(path, size, 2);
}

}  // namespace

std::string shard_header(const ShardLayout& layout) {
  Header header = layout.token_bytes == 2 ? kNarrow : kWide;
  if (layout.marked) header.version = kMarkedVersion;
  header.tokens = static_cast<uint32_t>(layout.tokens);
  std::string bytes(kShardHeaderBytes, '\0');
  std::memcpy(bytes.data(), &header, sizeof(header));
  return bytes;
}

ShardLayout parse_shard(std::string_view start, const std::string& name,
                        std::optional<int64_t> file_size) {
  const int64_t size = file_size.value_or(std::ssize(start));
  if (std::ssize(start) < kShardHeaderBytes) {
    fail_input("{} is cut short: {} bytes, less than a token shard's header; prepare it again",
               name, size);
  }
  Header header{};
  std::memcpy(&header, start.data(), sizeof(header));
  if (header.magic != kNarrow.magic && header.magic != kWide.magic) {
    fail_input(
        "{} is not a token shard (its magic number is {}); make one with `stoker prepare`, which "
        "takes ids that have no header with --format uint16 or uint32",
        name, header.magic);
  }
  const bool wide = header.magic == kWide.magic;
  const bool marked = wide && header.version == kMarkedVersion;
  if (const uint32_t known = (wide ? kWide : kNarrow).version; header.version != known && !marked) {
    fail_input("{} is a token shard of version {}, and only {} is known; prepare it again", name,
               header.version, known);
  }
  const ShardLayout layout{.tokens = header.tokens, .token_bytes = wide ? 4 : 2, .marked = marked};
  if (const int64_t expected = layout.offset + layout.bytes(); size != expected) {
    fail_input("{} is {}: its {} tokens take {} bytes and it has {}; copy or prepare it again",
               name, size < expected ? "cut short" : "too long", layout.tokens, expected, size);
  }
  return layout;
}

bool is_token_file(const std::string& path) {
  if (has_numpy_name(path) || has_nanogpt_name(path)) return true;
  if (!lower_case(path).ends_with(".bin") || !is_regular_file(path)) return false;
  const std::optional<KnownFormat> known = recognise(first_bytes(path, 8));
  return known && (known->kind == FileKind::shard || known->kind == FileKind::numpy);
}

std::vector<ShardLayout> find_layouts(const std::vector<std::string>& paths,
                                      std::optional<int64_t> bare_id_bytes) {
  std::vector<ShardLayout> layouts;
  std::vector<size_t> arrays;
  std::string names;
  for (const std::string& path : paths) {
    const std::optional<ShardLayout> layout = own_layout(path, bare_id_bytes);
    if (!layout) {
      arrays.push_back(layouts.size());
      names += path + '\0';
    }
    layouts.push_back(layout.value_or(ShardLayout{}));
  }
  if (arrays.empty()) return layouts;
  const auto feed = [rest = std::string_view(names)]() mutable { return std::exchange(rest, {}); };
  const std::vector<std::string> lines =
      PythonHelper({"numpy", paths[arrays[0]]}, "reading " + paths[arrays[0]], feed).lines();
  for (size_t i = 0; i < arrays.size(); ++i) {
    ShardLayout& layout = layouts[arrays[i]];
    std::istringstream(lines.at(i)) >> layout.tokens >> layout.token_bytes >> layout.offset;
  }
  return layouts;
}

}  // namespace stoker
