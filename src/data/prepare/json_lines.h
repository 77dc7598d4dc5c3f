#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "core/error.h"
#include "data/prepare/decompressor.h"

namespace stoker {

// Takes each document as any number of pieces of valid UTF-8, the last with `ends_document` set.
using TextSink = std::function<void(std::string_view text, bool ends_document)>;

struct RecordCounts {
  int64_t null_texts = 0;
  int64_t lone_surrogates = 0;  // each became U+FFFD
};

// A record has no text, and has the fields of a conversation.
class HoldsConversations : public InputError {
 public:
  using InputError::InputError;
};

// Streams the string in each record's `column`, so a record may be larger than memory. Records are
// JSON objects, one after another or in an array. `text` gives valid UTF-8, and `name` stands for
// it in errors.
RecordCounts read_json_records(const NextBlock& text, const std::string& column,
                               const std::string& name, const TextSink& sink);

// Gives each record's own JSON as a document.
RecordCounts read_whole_records(const NextBlock& text, const std::string& name,
                                const TextSink& sink);

}  // namespace stoker
