#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stoker {

// Holds the files below in a data or run folder, beside tokenizer.json.
inline constexpr const char* kPublishedName = "tokenizer.published.json";

inline constexpr const char* kModelConfigName = "config.json";
inline constexpr const char* kGenerationConfigName = "generation_config.json";
inline constexpr const char* kTokenizerConfigName = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensName = "special_tokens_map.json";
inline constexpr const char* kAddedTokensName = "added_tokens.json";

// Whether that class of transformers' takes tokenizer.json as it is.
inline bool is_plain_tokenizer_class(std::string_view name) {
  return name == "PreTrainedTokenizerFast" || name == "TokenizersBackend";
}

// What a Hugging Face folder holds besides weights and tokenizer.json: the chat template, the roles
// of special tokens and the settings of generation. It travels with the tokenizer, through data
// folders and checkpoints, so that an export can hand it on.
struct PublishedFiles {
  std::map<std::string, std::string> files;  // by path within the folder

  // The weights came from that folder too, so its config and generation settings are theirs.
  bool with_weights = false;

  // Reads kPublishedName and then transformers' files. A damaged one is left out, with a warning.
  static PublishedFiles in_folder(const std::string& folder);

  static PublishedFiles from_json(std::string_view text, const std::string& name);
  std::string json() const;

  static bool is_known_name(const std::string& name);

  bool has_chat_template() const;

  // A setting of the tokenizer that is text or a token, such as "eos_token".
  std::optional<std::string> tokenizer_setting(const std::string& key) const;

  // The ids at which transformers' generate() stops.
  std::vector<int64_t> stop_ids() const;
  void stop_also_at(int64_t id);

  // Takes the other's account of the tokenizer, and keeps its own of the model.
  void take_tokenizer_files(const PublishedFiles& other);
};

}  // namespace stoker
