#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer.h"
#include "data/tokenizer/spec.h"

// What Hugging Face's own libraries do for us. python/stoker/tokenizer_library.py is the other end.
namespace stoker {

class PythonHelper;

// The tokenizer.json of what transformers makes of a folder, or of a SentencePiece model file.
std::string converted_tokenizer_json(const std::string& path);

// A tokenizer in Python processes: one for each thread that calls at once, started when needed.
class LibraryTokenizer {
 public:
  explicit LibraryTokenizer(const TokenizerSpec& spec);
  ~LibraryTokenizer();

  std::vector<int32_t> encode(std::string_view text, EncodeOptions options) const;
  std::vector<int32_t> encode_chat(const PublishedFiles& published,
                                   std::span<const Message> messages, EncodeOptions options) const;
  std::vector<int32_t> encode_conversations(const Tokenizer& tokenizer,
                                            std::span<const std::string_view> records,
                                            const std::string& column) const;

 private:
  std::vector<int32_t> ask(const std::string& request) const;
  std::unique_ptr<PythonHelper> take_process() const;

  const TokenizerSpec* spec_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<PythonHelper>> idle_;
};

}  // namespace stoker
