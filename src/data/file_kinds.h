#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// What a file is, as its first bytes or its name say.
namespace stoker {

enum class FileKind : uint8_t { parquet, arrow, numpy, shard, pointer, other };

// A format that is not text. Messages say "it is `is`; `fix`".
struct KnownFormat {
  FileKind kind;
  const char* is;
  const char* fix;
};

// `start` is a file's first 512 bytes or more.
std::optional<KnownFormat> recognise(std::string_view start);

std::string first_bytes(const std::string& path, int64_t count);

// In lower case, and without what compressing, numbering or backing up put after it: ".jsonl" for
// data.JSONL.1.gz. Empty if there is none.
std::string extension_of(const std::string& path);

bool is_text_extension(std::string_view extension);

// Judges the start of decoded text. A file that is named as text may hold more stray bytes.
bool is_plain_text(std::string_view text, bool named_as_text);

}  // namespace stoker
