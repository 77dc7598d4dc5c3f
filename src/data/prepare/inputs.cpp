#include "data/prepare/inputs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/python.h"
#include "core/text.h"
#include "data/file_kinds.h"
#include "data/prepare/separator.h"
#include "data/shard_layout.h"

namespace stoker {
namespace {

constexpr std::string_view kUsualSeparators[] = {"<|endoftext|>", "<|end_of_text|>"};

// The task of python/stoker/helper.py that reads this file, or null. The name counts too, so that a
// damaged file is refused and not skipped or read as text.
const char* columnar_task(const std::optional<KnownFormat>& known, std::string_view extension) {
  if (known && known->kind == FileKind::parquet) return "parquet";
  if (known && known->kind == FileKind::arrow) return "arrow";
  if (extension == ".parquet") return "parquet";
  return extension == ".arrow" || extension == ".feather" ? "arrow" : nullptr;
}

// Only the start of a file is judged as text or not, and a copy breaks off later.
void refuse_zeros(std::string_view text, const std::string& name) {
  static const std::string zeros(512, '\0');
  if (text.find(zeros) == std::string_view::npos) return;
  fail_input(
      "{} has a long run of zero bytes, as a broken copy has; copy it again, or read it as it is "
      "with --format text",
      name);
}

// It is read as one document, and looks like something else.
void warn_if_not_prose(std::string_view start, std::string_view extension,
                       const std::string& column, const std::string& name) {
  if (extension == ".csv" || extension == ".tsv") {
    note(
        "warning: {} has no column named \"text\", so it is read as one document, header and all; "
        "for a document from each row, give `stoker prepare` --column NAME",
        name);
  } else if (const std::optional<InputFormat> records = records_in(start, column)) {
    note("{} is read as one document, though it starts like records; for those, give --format {}",
         name, name_of(*records));
  } else if (extension == ".txt" &&
             lower_case(start.substr(0, 64)).find("<!doctype html") != std::string::npos) {
    note("warning: {} is a web page; if that is not meant, download the raw file instead", name);
  }
}

std::shared_ptr<std::FILE> open_nameless_file(const std::string& folder) {
  std::string path = join_path(folder, ".pipe-XXXXXX");
  const int number = mkstemp(path.data());
  if (number < 0) fail_run("cannot write in {}: {}", folder, std::strerror(errno));
  unlink(path.c_str());
  return {fdopen(number, "w+"), std::fclose};
}

}  // namespace

Input::Input(std::string path, bool found_in_folder)
    : path_(std::move(path)), found_in_folder_(found_in_folder) {
  struct stat status{};
  if (path_ != "-" && stat(path_.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
    size_ = status.st_size;
  }
}

NextBlock Input::open_stored(const ReadOptions& options) {
  const bool keep = options.preview_folder.has_value();
  std::shared_ptr<FileReader> file;
  if (size_ >= 0) {
    file = std::make_shared<FileReader>(path_);
  } else if (!pipe_) {
    pipe_.emplace(path_);
    if (keep) replay_ = open_nameless_file(*options.preview_folder);
  } else {
    std::rewind(replay_.get());
  }
  bytes_read_ = 0;
  const int64_t block_bytes = file ? std::clamp(size_, kBlockBytes / 16, kBlockBytes) : kBlockBytes;
  return [this, file, keep, block_bytes, block = std::string(block_bytes, '\0')]() mutable {
    const int64_t size = file ? file->read(block.data(), block_bytes) : read_pipe(block, keep);
    bytes_read_ += size;
    return std::string_view(block.data(), size);
  };
}

int64_t Input::read_pipe(std::string& block, bool keep) {
  if (replay_ && !keep) {
    const size_t size = std::fread(block.data(), 1, block.size(), replay_.get());
    if (std::ferror(replay_.get()) != 0) fail_run("cannot read back the copy of {}", name());
    if (size > 0) return static_cast<int64_t>(size);
    replay_.reset();
  }
  const int64_t size = pipe_->read(block.data(), std::ssize(block));
  if (keep && (std::fwrite(block.data(), 1, size, replay_.get()) != static_cast<size_t>(size) ||
               std::fflush(replay_.get()) != 0)) {
    fail_run("cannot keep a copy of {} in the output folder: {}", name(), std::strerror(errno));
  }
  return size;
}

void Input::skip_or_refuse(std::string_view is, std::string_view fix) const {
  if (!found_in_folder_) fail_input("{} is {}; {}", name(), is, fix);
  if (!quiet_) note("skipping {}: it is {}", name(), is);
}

void Input::report(const RecordCounts& counts, int64_t replaced) const {
  if (quiet_) return;
  if (const int64_t invalid = replaced + counts.lone_surrogates; invalid > 0) {
    note(
        "warning: {}: {} invalid byte sequence(s) became U+FFFD; if the file is in another "
        "encoding, convert it to UTF-8",
        name(), invalid);
  }
  if (counts.null_texts > 0) {
    note("warning: {}: skipped {} record(s) whose text is null", name(), counts.null_texts);
  }
}

void Input::read(const ReadOptions& options, const TextSink& sink, Findings& findings) {
  quiet_ = options.preview_folder.has_value();
  const NextBlock next_bytes = decompress(open_stored(options), name());
  const std::string_view first = next_bytes();
  const std::optional<KnownFormat> known = recognise(first);
  const bool as_it_is = options.format == InputFormat::text;
  // Skipping this one would leave data out.
  if (known && known->kind == FileKind::pointer && !as_it_is) {
    fail_input("{} is {}; {}", name(), known->is, known->fix);
  }
  if (const char* task = columnar_task(known, extension_of(path_))) {
    if (known && (size_ < 0 || first_bytes(path_, 8) != first.substr(0, 8))) {
      fail_input("{} is {}; {}", name(), known->is, known->fix);
    }
    findings.records = true;
    return read_columns(task, options, sink);
  }
  if (known && !as_it_is) return skip_or_refuse(known->is, known->fix);
  if (options.format == InputFormat::by_name && is_token_file(path_)) {
    return skip_or_refuse("token ids, by its name",
                          "prepare them without text, or give --format text");
  }
  read_decoded(first, next_bytes, options, sink, findings);
}

// Python prints each row as a line of JSON with the field "text", or with all for conversations.
void Input::read_columns(const char* task, const ReadOptions& options, const TextSink& sink) {
  PythonHelper helper(options.conversations
                          ? std::vector<std::string>{"records", path_, task}
                          : std::vector<std::string>{task, path_, options.column.value_or("text")},
                      "reading " + path_);
  bytes_read_ = 0;
  const NextBlock lines = [&] {
    constexpr int64_t kUsualCompression = 3;  // good enough for a progress bar
    const std::string_view block = helper.next_block();
    bytes_read_ = block.empty()
                      ? size_
                      : std::min(bytes_read_ + std::ssize(block) / kUsualCompression, size_);
    return block;
  };
  report(options.conversations ? read_whole_records(lines, name(), sink)
                               : read_json_records(lines, "text", name(), sink),
         0);
}

void Input::read_decoded(std::string_view first, const NextBlock& next_bytes,
                         const ReadOptions& options, const TextSink& sink, Findings& findings) {
  const std::string extension = extension_of(path_);
  const bool by_name = options.format == InputFormat::by_name;
  TextDecoder decoder(!by_name || is_text_extension(extension));
  std::string text;
  bool ended = first.empty();
  const auto decode_block = [&] {
    for (text.clear(); std::ssize(text) < kBlockBytes / 8 && !ended;) {
      const std::string_view bytes = first.empty() ? next_bytes() : std::exchange(first, {});
      ended = bytes.empty();
      decoder.decode(bytes, ended, text);
    }
    return std::string_view(text);
  };
  std::string_view start = decode_block();
  if (start.empty()) return;
  if (by_name && !is_plain_text(start, is_text_extension(extension))) {
    return skip_or_refuse(
        "not text in UTF-8 or UTF-16",
        "convert it to UTF-8, or read it as it is with --format text. If it holds "
        "token ids, give their size with --format uint16 or uint32");
  }
  const NextBlock next_text = [&] {
    const std::string_view block = start.empty() ? decode_block() : std::exchange(start, {});
    if (options.format != InputFormat::text) refuse_zeros(block, name());
    return block;
  };

  if (options.conversations) {
    const bool is_json = records_in(start, "text") == InputFormat::json ||
                         choose_format(extension, start, std::nullopt, true) == InputFormat::json;
    if (!is_json) return skip_or_refuse("not JSON", "save conversations as JSON Lines or Parquet");
    const RecordCounts counts = read_whole_records(next_text, name(), sink);
    return report(counts, decoder.replaced());
  }
  const std::string column = options.column.value_or("text");
  const InputFormat format =
      by_name ? choose_format(extension, start, options.column, found_in_folder_) : options.format;
  RecordCounts counts;
  if (format == InputFormat::text) {
    if (by_name && !quiet_) warn_if_not_prose(start, extension, column, name());
    read_prose(next_text, options, sink, findings);
  } else if (format == InputFormat::json) {
    counts = read_json_records(next_text, column, name(), sink);
  } else {
    PythonHelper helper({"table", name(), name_of(format), column}, "reading " + name(), next_text);
    counts = read_json_records([&] { return helper.next_block(); }, "text", name(), sink);
  }
  findings.records = findings.records || format != InputFormat::text;
  report(counts, decoder.replaced());
}

void Input::read_prose(const NextBlock& text, const ReadOptions& options, const TextSink& sink,
                       Findings& findings) const {
  if (options.separator) {
    DocumentCutter cutter(*options.separator, sink);
    for (auto block = text(); !block.empty(); block = text()) cutter.add(block, false);
    cutter.add({}, true);
    findings.separators += cutter.separators();
    return;
  }
  for (auto block = text(); !block.empty(); block = text()) {
    for (const std::string_view marker : kUsualSeparators) {
      if (!findings.marker.empty() || block.find(marker) == std::string_view::npos) continue;
      findings.marker = marker;
      findings.marked_input = name();
    }
    sink(block, false);
  }
  sink({}, true);
}

}  // namespace stoker
