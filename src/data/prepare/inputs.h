#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>

#include "core/files.h"
#include "data/prepare/input_format.h"
#include "data/prepare/json_lines.h"

namespace stoker {

struct ReadOptions {
  InputFormat format = InputFormat::by_name;
  std::optional<std::string> column;  // "text" unless set

  // Set when this reading is a first look: notes are left to the next, and what a pipe gives is
  // kept for it in a nameless file in this folder.
  std::optional<std::string> preview_folder;

  std::optional<std::string> separator;  // between the documents of a text file

  bool conversations = false;  // each record is handed over whole, as JSON
};

// What reading has shown about the options, over any number of inputs.
struct Findings {
  bool records = false;
  int64_t separators = 0;
  std::string marker;  // one that usually separates documents, and was read as text
  std::string marked_input;
};

// A file or a pipe of documents.
class Input {
 public:
  Input(std::string path, bool found_in_folder);

  const std::string& path() const { return path_; }
  std::string name() const { return path_ == "-" ? "standard input" : path_; }

  // As stored; the size is negative for a pipe.
  int64_t size() const { return size_; }
  int64_t bytes_read() const { return bytes_read_; }

  // Starts from the beginning each time. The sink may throw to stop early.
  void read(const ReadOptions& options, const TextSink& sink, Findings& findings);

 private:
  NextBlock open_stored(const ReadOptions& options);
  int64_t read_pipe(std::string& block, bool keep);
  void read_columns(const char* task, const ReadOptions& options, const TextSink& sink);
  void read_decoded(std::string_view first, const NextBlock& next_bytes, const ReadOptions& options,
                    const TextSink& sink, Findings& findings);
  void read_prose(const NextBlock& text, const ReadOptions& options, const TextSink& sink,
                  Findings& findings) const;
  void skip_or_refuse(std::string_view is, std::string_view fix) const;
  void report(const RecordCounts& counts, int64_t replaced) const;

  std::string path_;
  bool found_in_folder_;
  bool quiet_ = false;
  int64_t size_ = -1;
  int64_t bytes_read_ = 0;
  std::optional<FileReader> pipe_;
  std::shared_ptr<std::FILE> replay_;
};

}  // namespace stoker
