#include "data/prepare/json_lines.h"

#include <simdjson.h>

#include <charconv>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/text.h"

// simdjson parses one whole record in memory. What is here finds where each record ends, hands over
// a long string in parts, and mends the two faults that simdjson refuses and real corpora have.
namespace stoker {
namespace {

constexpr int kMaxDepth = 64;
constexpr size_t kLongestString = 4 * kBlockBytes;
constexpr size_t kEscapeBytes = 6;  // as in \u00e9
constexpr std::string_view kSpace = " \t\n";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Whether `raw` starts with the escape of one of the 1,024 surrogates from `first` on.
bool starts_with_surrogate(std::string_view raw, uint32_t first) {
  uint32_t unit = 0;
  if (raw.size() < kEscapeBytes || !raw.starts_with("\\u")) return false;
  std::from_chars(raw.data() + 2, raw.data() + kEscapeBytes, unit, 16);
  return unit - first < 1024;
}

// The length of the byte, escape or pair of escapes that `raw` starts with.
size_t unit_length(std::string_view raw) {
  if (raw[0] != '\\') return 1;
  if (!raw.starts_with("\\u")) return 2;
  const bool pair =
      starts_with_surrogate(raw, 0xD800) && starts_with_surrogate(raw.substr(kEscapeBytes), 0xDC00);
  return pair ? 2 * kEscapeBytes : kEscapeBytes;
}

// Escapes the control characters in strings, and replaces each half of a surrogate pair.
std::string mended(std::string_view record, int64_t& lone_surrogates) {
  std::string sound;
  for (bool in_string = false; !record.empty();) {
    const std::string_view unit = record.substr(0, unit_length(record));
    record.remove_prefix(unit.size());
    if (unit == "\"") in_string = !in_string;
    if (in_string && static_cast<uint8_t>(unit[0]) < ' ') {
      sound += fmt::format("\\u{:04x}", int{unit[0]});
    } else if (unit.size() == kEscapeBytes &&
               (starts_with_surrogate(unit, 0xD800) || starts_with_surrogate(unit, 0xDC00))) {
      sound += "\\ufffd";
      ++lone_surrogates;
    } else {
      sound += unit;
    }
  }
  return sound;
}

struct Fields {
  bool has_column = false;
  bool column_is_last = false;
  std::optional<std::string_view> text;  // valid until the next record is parsed
  std::string other_keys;
  bool has_turns = false;  // of a conversation
};

class RecordReader {
 public:
  RecordReader(std::string column, const std::string& name, const TextSink& sink,
               bool whole = false)
      : column_(std::move(column)), name_(name), sink_(sink), whole_(whole) {}

  RecordCounts read_all(const NextBlock& next_block) {
    for (std::string_view block = next_block(); !block.empty(); block = next_block()) {
      while (!block.empty()) {
        if (depth_ == 0 && block[0] == '{' && take_short_line(block)) continue;
        block.remove_prefix(in_string_ ? take_string(block) : take(block[0]));
      }
    }
    if (depth_ > 0 || in_array_) fail_cut_short();
    return counts_;
  }

 private:
  [[noreturn]] void fail(std::string_view fault) const {
    fail_input("{}, line {}: {}", name_, record_line_, fault);
  }

  [[noreturn]] void fail_cut_short() const {
    fail("the record is cut short; complete or remove it");
  }

  [[noreturn]] void fail_expecting(std::string_view what) const {
    fail(fmt::format("expected {}; fix the JSON, or read the file with --format text", what));
  }

  // Whether the record has one of `marks` as the last thing before `at`.
  bool follows(std::string_view marks, size_t at) const {
    return marks.find(record_[record_.find_last_not_of(kSpace, at - 1)]) != std::string_view::npos;
  }

  // Most records are one line without nesting, whose end needs no search byte by byte.
  bool take_short_line(std::string_view& block) {
    constexpr size_t kLongestLine = 1024;
    const size_t end = block.substr(0, kLongestLine).find('\n');
    if (whole_ || end == std::string_view::npos) return false;
    const std::string_view line = block.substr(0, end);
    if (line.find('}') != end - 1 || line.find('{', 1) != line.npos || line.find('[') != line.npos)
      return false;
    record_line_ = line_;
    record_ = line;
    Fields fields;
    const bool is_sound = read_fields(record_, fields) == simdjson::SUCCESS;
    record_.clear();
    if (!is_sound) return false;
    pass_on(fields);
    block.remove_prefix(end + 1);
    ++line_;
    return true;
  }

  // These two return how many bytes they took.
  size_t take(char byte) {
    if (byte == '\n') ++line_;
    if (depth_ == 0 && !starts_record(byte)) return 1;
    if (byte == '{' && depth_ > 0 && !follows(":,[", record_.size())) fail_cut_short();
    record_ += byte;
    if (byte == '"') {
      in_string_ = true;
      string_start_ = record_.size();
    } else if ((byte == '{' || byte == '[') && depth_++ > kMaxDepth) {
      fail(fmt::format("nesting passes the limit of {} levels", kMaxDepth));
    } else if ((byte == '}' || byte == ']') && --depth_ == 0) {
      finish_record();
    }
    return 1;
  }

  size_t take_string(std::string_view block) {
    const size_t quote = block.find('"');
    const std::string_view part = block.substr(0, quote);
    if (part.find('\n') != std::string_view::npos) fail_cut_short();
    record_ += part;
    if (!whole_ && record_.size() - string_start_ > kLongestString) pass_on_part();
    if (quote == std::string_view::npos) return block.size();
    const size_t backslashes = record_.size() - 1 - record_.find_last_not_of('\\');
    in_string_ = backslashes % 2 == 1;
    record_ += '"';
    return quote + 1;
  }

  // Between records there may be the array around them, and the marks of files that were joined on.
  bool starts_record(char byte) {
    if (kSpace.find(byte) != std::string_view::npos) return false;
    record_line_ = line_;
    if (byte == (in_array_ ? ']' : '[')) {
      in_array_ = !in_array_;
    } else if (byte != '{' && !(in_array_ && byte == ',') &&
               kByteOrderMark.find(byte) == std::string_view::npos) {
      fail_expecting("a record such as {\"text\": ...}");
    }
    return byte == '{';
  }

  void finish_record() {
    if (whole_) {
      sink_(mended(record_, counts_.lone_surrogates), true);
      record_.clear();
      return;
    }
    pass_on(parse(record_));
    record_.clear();
  }

  void pass_on(const Fields& fields) {
    if (!fields.has_column && fields.has_turns && column_ == "text") {
      throw HoldsConversations(fmt::format(
          "{} holds conversations; prepare them apart from any text, with --format chat", name_));
    }
    if (!fields.has_column) {
      fail(fmt::format("the record has no \"{}\" (it has: {}); name the text with --column",
                       column_, fields.other_keys));
    }
    if (fields.text) sink_(*fields.text, true);
    counts_.null_texts += fields.text ? 0 : 1;
  }

  // Takes nearly all of the unfinished string out of the record, and passes it on if it is the
  // text.
  void pass_on_part() {
    size_t cut = string_start_;
    while (cut + 3 * kEscapeBytes < record_.size()) {
      cut += unit_length(std::string_view(record_).substr(cut));
    }
    while (cut > string_start_ && is_utf8_continuation(record_[cut])) --cut;
    if (depth_ == 1 && follows(":", string_start_ - 1)) {
      std::string so_far = record_.substr(0, cut) + "\"}";
      if (const Fields fields = parse(so_far); fields.column_is_last) sink_(*fields.text, false);
    }
    record_.erase(string_start_, cut - string_start_);
  }

  Fields parse(std::string& record) {
    Fields fields;
    simdjson::error_code error = read_fields(record, fields);
    if (error == simdjson::UNESCAPED_CHARS || error == simdjson::STRING_ERROR) {
      record = mended(record, counts_.lone_surrogates);
      error = read_fields(record, fields = {});
    }
    if (error == simdjson::STRING_ERROR) fail_expecting("an escape such as \\n, \\\\ or \\u00e9");
    if (error != simdjson::SUCCESS) {
      fail_expecting(
          "keys in double quotes, each with a colon and a value, and commas only between them");
    }
    return fields;
  }

  simdjson::error_code read_fields(std::string& record, Fields& fields) {
    record.reserve(record.size() + simdjson::SIMDJSON_PADDING);
    simdjson::ondemand::document document;
    simdjson::ondemand::object object;
    auto error = parser_.iterate(record.data(), record.size(), record.capacity()).get(document);
    if (error || (error = document.get_object().get(object))) return error;
    for (auto field : object) {
      std::string_view key;
      simdjson::ondemand::value value;
      if ((error = field.unescaped_key().get(key)) || (error = field.value().get(value))) break;
      fields.column_is_last = key == column_;
      if (key != column_) {
        fields.has_turns |= key == "messages" || key == "conversations" || key == "conversation" ||
                            key == "completion";
        if (fields.has_column || fields.other_keys.size() > 200) continue;
        fields.other_keys.append(fields.other_keys.empty() ? "" : ", ").append(key.substr(0, 200));
        continue;
      }
      if (fields.has_column) fail(fmt::format("\"{}\" is there twice; keep one", column_));
      fields.has_column = true;
      const std::string_view token = value.raw_json_token();
      if (!token.starts_with('"')) {
        if (token.substr(0, token.find_first_of(kSpace)) == "null") continue;
        fail(fmt::format("\"{}\" is not a string; name the text with --column", column_));
      }
      if ((error = value.get_string().get(fields.text.emplace()))) break;
    }
    return error;
  }

  std::string column_;
  const std::string& name_;
  const TextSink& sink_;
  bool whole_;
  simdjson::ondemand::parser parser_;
  std::string record_;
  size_t string_start_ = 0;  // in `record_`, after the opening quote
  int depth_ = 0;
  bool in_string_ = false;
  bool in_array_ = false;
  int64_t line_ = 1;
  int64_t record_line_ = 1;
  RecordCounts counts_;
};

}  // namespace

RecordCounts read_json_records(const NextBlock& text, const std::string& column,
                               const std::string& name, const TextSink& sink) {
  return RecordReader(column, name, sink).read_all(text);
}

RecordCounts read_whole_records(const NextBlock& text, const std::string& name,
                                const TextSink& sink) {
  return RecordReader({}, name, sink, true).read_all(text);
}

}  // namespace stoker
