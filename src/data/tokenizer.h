#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stoker {

struct PublishedFiles;
struct TokenizerSpec;
class BpeModel;

struct EncodeOptions {
  bool special_tokens = false;  // their spellings become those tokens, and do not stay text
  bool continues = false;       // other text came before, so no space is put in front
};

// One turn of a conversation.
struct Message {
  std::string role;  // system, user or assistant
  std::string content;
};

// Any Hugging Face tokenizer. Byte-level BPE is encoded here, and other kinds by the `tokenizers`
// library. It never changes, is cheap to copy and may be shared by threads.
class Tokenizer {
 public:
  // `source` is a tokenizer.json, a SentencePiece .model file, a folder, a hub id or "bytes".
  static Tokenizer load(const std::string& source);

  static bool is_in_folder(const std::string& folder);
  static Tokenizer from_folder(const std::string& folder);

  // `name` stands for the text in errors.
  static Tokenizer from_json(std::string json, const std::string& name);

  // Ids 0 to 255 are the bytes, and 256 is BOS.
  static Tokenizer bytes();

  explicit Tokenizer(TokenizerSpec spec);

  // The text of tokenizer.json; for a loaded tokenizer, the text that was loaded.
  const std::string& json() const;

  // Writes tokenizer.json, and the published files beside it.
  void save(const std::string& path) const;
  void save_published(const std::string& folder) const;

  const PublishedFiles& published() const;
  Tokenizer with(PublishedFiles published) const;

  // Adds no BOS. Invalid UTF-8 reads as U+FFFD.
  std::vector<int32_t> encode(std::string_view text, EncodeOptions options = {}) const;

  // Through the chat template, up to where the assistant's answer starts.
  std::vector<int32_t> encode_chat(std::span<const Message> messages,
                                   EncodeOptions options = {}) const;
  void require_chat_template() const;

  // The marked tokens of those that have an answer. Each is a name for errors, a zero byte, and a
  // JSON record. Unless it is empty, `column` is the field that holds the messages.
  std::vector<int32_t> encode_conversations(std::span<const std::string_view> records,
                                            const std::string& column) const;

  // The tokens' bytes, special ones spelled out. They may stop inside a UTF-8 character.
  std::string decode(std::span<const int32_t> ids) const;

  // Empty for an id outside the vocabulary.
  std::string_view token(int32_t id) const;
  bool is_special(int32_t id) const;

  // By id, the bytes of text that each token stands for: 0 for special tokens.
  std::vector<int32_t> byte_lengths() const;

  int64_t vocab_size() const;

  // Whether each id that both have means the same.
  bool agrees_with(const Tokenizer& other) const;

  // The BOS or end-of-text token that starts each document.
  int32_t bos() const;

  // Whether transformers puts BOS before a text.
  bool adds_bos() const;

  // A model that was trained here has seen it; a published one is prompted as in transformers.
  bool prompts_need_bos() const;

  // The token that ends each document, if the tokenizer was published with one that is not BOS.
  std::optional<int32_t> end() const;

  // Whether transformers would stop generating at it.
  bool stops_at(int32_t id) const;

  const BpeModel& model() const { return *model_; }

 private:
  struct Roles;

  std::shared_ptr<const BpeModel> model_;
  std::shared_ptr<const Roles> roles_;
};

}  // namespace stoker
