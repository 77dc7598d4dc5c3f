#include "data/prepare/input_format.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "data/file_kinds.h"

namespace stoker {
namespace {

constexpr std::pair<const char*, InputFormat> kNames[] = {
    {"auto", InputFormat::by_name},  {"text", InputFormat::text},
    {"txt", InputFormat::text},      {"jsonl", InputFormat::json},
    {"json", InputFormat::json},     {"csv", InputFormat::csv},
    {"tsv", InputFormat::tsv},       {"raw-tsv", InputFormat::raw_tsv},
    {"uint16", InputFormat::uint16}, {"uint32", InputFormat::uint32}};

bool starts_like_json(std::string_view start) {
  const auto accept = [&](char mark) {
    start.remove_prefix(std::min(start.find_first_not_of(" \t\n"), start.size()));
    if (!start.starts_with(mark)) return false;
    start.remove_prefix(1);
    return true;
  };
  accept('[');
  return accept('{') && accept('"');
}

bool has_cell(std::string_view line, char delimiter, const std::string& cell) {
  if (line.find(delimiter) == std::string_view::npos) return false;
  const std::string cells = fmt::format("{0}{1}{0}", delimiter, line);
  return cells.find(fmt::format("{0}{1}{0}", delimiter, cell)) != std::string::npos ||
         cells.find(fmt::format("{0}\"{1}\"{0}", delimiter, cell)) != std::string::npos;
}

// Whether one of the lines where python/stoker/tables.py looks for a header has the cell "text".
bool may_have_text_column(std::string_view start) {
  constexpr int kHeaderLines = 21;
  std::string cells = ",";
  int lines = 0;
  for (const char letter : start) {
    if (letter == '\n' && ++lines == kHeaderLines) break;
    if (letter == ' ' || letter == '"') continue;
    cells += std::string_view(";\t|\n").find(letter) == std::string_view::npos ? letter : ',';
  }
  return lower_case(cells + ',').find(",text,") != std::string::npos;
}

std::string_view first_line(std::string_view start) {
  start.remove_prefix(std::min(start.find_first_not_of('\n'), start.size()));
  return start.substr(0, start.find('\n'));
}

}  // namespace

InputFormat format_named(const std::string& name) {
  for (const auto& [known, format] : kNames) {
    if (lower_case(name) == known) return format;
  }
  fail_input("--format is auto, text, jsonl, csv, tsv, raw-tsv, chat, uint16 or uint32, not \"{}\"",
             name);
}

const char* name_of(InputFormat format) {
  return std::ranges::find(kNames, format, [](const auto& entry) { return entry.second; })->first;
}

std::optional<InputFormat> records_in(std::string_view start, const std::string& column) {
  if (starts_like_json(start)) return InputFormat::json;
  const std::string header = lower_case(first_line(start).substr(0, 4096));
  for (const char delimiter : {'\t', ',', ';', '|'}) {
    if (!has_cell(header, delimiter, lower_case(column))) continue;
    return delimiter == '\t' ? InputFormat::tsv : InputFormat::csv;
  }
  return std::nullopt;
}

InputFormat choose_format(std::string_view extension, std::string_view start,
                          const std::optional<std::string>& column, bool found_in_folder) {
  for (const std::string_view json : {".json", ".jsonl", ".jsonlines", ".ndjson"}) {
    if (extension == json) return InputFormat::json;
  }
  if (extension == ".csv" || extension == ".tsv") {
    if (!column && !may_have_text_column(start)) return InputFormat::text;
    return extension == ".csv" ? InputFormat::csv : InputFormat::tsv;
  }
  const std::string name = column.value_or("text");
  const std::optional<InputFormat> records = records_in(start, name);
  if (column && !found_in_folder && extension != ".txt") {
    return records.value_or(first_line(start) == name ? InputFormat::csv : InputFormat::json);
  }
  if (!records || is_text_extension(extension)) return InputFormat::text;
  // A notebook or a program's settings are JSON too, and one document.
  const bool has_text = first_line(start).find('"' + name + '"') != std::string_view::npos;
  return records != InputFormat::json || extension.empty() || has_text ? *records
                                                                       : InputFormat::text;
}

}  // namespace stoker
