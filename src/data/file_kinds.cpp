#include "data/file_kinds.h"

#include <algorithm>

#include "core/files.h"
#include "core/text.h"

namespace stoker {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view bytes;
  KnownFormat format;
  size_t offset = 0;
};

constexpr const char* kUnpack = "unpack it first";
constexpr const char* kSaveAsText = "save its text as a .txt or .jsonl file";
constexpr const char* kNeedsPlainFile = "that is read only from a plain file, so save or unpack it";
constexpr const char* kNeedsNoText = "give it to `stoker prepare` as a plain file, with no text";

constexpr KnownFormat kArrow{FileKind::arrow, "Arrow", kNeedsPlainFile};
constexpr KnownFormat kShard{FileKind::shard, "a shard of token ids", kNeedsNoText};
constexpr KnownFormat kTar{FileKind::other, "packed with tar", kUnpack};
constexpr KnownFormat kPickle{FileKind::other, "a Python pickle", kSaveAsText};

constexpr Signature kSignatures[] = {
    {"PAR1\x15", {FileKind::parquet, "Parquet", kNeedsPlainFile}},
    {"ARROW1\0\0"sv, kArrow},
    {"FEA1\0\0\0\0"sv, kArrow},
    {"\xFF\xFF\xFF\xFF", kArrow},
    {"\x93NUMPY", {FileKind::numpy, "a NumPy array", kNeedsNoText}},
    {"\x88\xD8\x34\x01", kShard},
    {"\xA1\xD9\x34\x01", kShard},
    {"version https://git-lfs.",
     {FileKind::pointer, "a Git LFS pointer, not the data", "fetch that with `git lfs pull`"}},
    {"/annex/objects/",
     {FileKind::pointer, "a git-annex pointer, not the data", "fetch that with `git annex get`"}},
    {"\x1F\x8B\x08", {FileKind::other, "packed with gzip", kUnpack}},
    {"\x28\xB5\x2F\xFD", {FileKind::other, "packed with zstd", kUnpack}},
    {"\x04\x22\x4D\x18", {FileKind::other, "packed with lz4", kUnpack}},
    {"\3757zXZ\0"sv, {FileKind::other, "packed with xz", kUnpack}},
    {"1AY&SY", {FileKind::other, "packed with bzip2", kUnpack}, 4},
    {"PK\3\4",
     {FileKind::other, "packed with zip",
      "unpack it first, or if it is a document or a spreadsheet, save it as .txt or .csv"}},
    {"7z\xBC\xAF", {FileKind::other, "packed with 7z", kUnpack}},
    {"ustar\0"sv, kTar, 257},
    {"ustar  \0"sv, kTar, 257},
    {"%PDF-", {FileKind::other, "a PDF document", kSaveAsText}},
    {"{\\rtf1", {FileKind::other, "an RTF document", kSaveAsText}},
    {"SQLite format 3\0"sv, {FileKind::other, "an SQLite database", kSaveAsText}},
    {"Obj\1", {FileKind::other, "an Avro file", kSaveAsText}},
    {"\x80\2]q", kPickle},
    {"\x80\2}q", kPickle},
    {"\x80\3]q", kPickle},
    {"\x80\3}q", kPickle},
    {"\x80\4\x95", kPickle},
    {"\x80\5\x95", kPickle},
};

// `list` has a space after each extension.
bool is_listed(std::string_view extension, std::string_view list) {
  return !extension.empty() && list.find(std::string(extension) + ' ') != std::string_view::npos;
}

// Fast for what is rare.
int64_t count_of(std::string_view part, std::string_view text) {
  int64_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string_view::npos; ++at) ++count;
  return count;
}

}  // namespace

std::optional<KnownFormat> recognise(std::string_view start) {
  for (const auto& [bytes, format, offset] : kSignatures) {
    if (start.size() > offset && start.substr(offset).starts_with(bytes)) return format;
  }
  return std::nullopt;
}

std::string first_bytes(const std::string& path, int64_t count) {
  std::string start(count, '\0');
  start.resize(FileReader(path).read(start.data(), count));
  return start;
}

std::string extension_of(const std::string& path) {
  std::string name = lower_case(file_name(path));
  for (size_t dot = 0; (dot = name.rfind('.')) != std::string::npos; name.resize(dot)) {
    // The end of .json-00001-of-00010 or .txt~ does not count.
    std::string extension = name.substr(dot, name.find_first_of("-_~ ", dot) - dot);
    const bool number = extension.find_first_not_of(".0123456789") == std::string::npos;
    if (!number && !is_listed(extension, ".gz .zst .zstd .bak .old .orig .part ")) {
      return extension;
    }
  }
  return {};
}

bool is_text_extension(std::string_view extension) {
  return is_listed(
      extension,
      ".txt .text .md .markdown .rst .tex .log .srt .vtt .htm .html .xml .json .jsonl "
      ".jsonlines .ndjson .csv .tsv .toml .yaml .yml .ini .sql .py .c .h .cc .cpp .hpp .cs .go "
      ".java .js .ts .rs .sh .ps1 .bat ");
}

bool is_plain_text(std::string_view text, bool named_as_text) {
  text = text.substr(0, 4096);
  int64_t controls = 0;
  for (char control = 0; control < '\b'; ++control) controls += count_of({&control, 1}, text);
  const int64_t odd = controls + count_of("\xEF\xBF\xBD", text);
  if (odd == 0) return true;
  const int64_t characters = std::ssize(text) - std::ranges::count_if(text, is_utf8_continuation);
  if (!named_as_text && controls * 100 > characters) return false;
  return odd < (named_as_text ? 16 : 4) || odd * 5 < characters;
}

}  // namespace stoker
