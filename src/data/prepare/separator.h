#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "data/prepare/json_lines.h"

namespace stoker {

// Cuts one text into documents at each separator. A separator that has a line to itself takes that
// line's end with it, and blank space between two separators is no document.
class DocumentCutter {
 public:
  DocumentCutter(std::string separator, const TextSink& sink);

  // `last` marks the end of the text.
  void add(std::string_view text, bool last);

  int64_t separators() const { return separators_; }

 private:
  void give(std::string_view piece);
  void end_document();

  std::string separator_;
  const TextSink& sink_;
  std::string pending_;  // may be the start of a separator
  std::string blank_;    // all that the document has so far, until it has begun
  bool begun_ = false;
  bool at_line_start_ = true;
  int64_t separators_ = 0;
};

}  // namespace stoker
