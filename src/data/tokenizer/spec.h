#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace stoker {

inline constexpr int32_t kNoToken = -1;
inline constexpr int64_t kMaxVocab = int64_t{1} << 22;

// GPT-4's way of splitting text into words, with numbers in pairs of digits to suit small
// vocabularies.
inline constexpr const char* kDefaultSplitPattern =
    R"('(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|)"
    R"(\s*[\r\n]|\s+(?!\S)|\s+)";

inline constexpr const char* kGpt2SplitPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

struct Merge {
  int32_t left;
  int32_t right;
  int32_t result;
};

// A token outside BPE, found in text by its spelling; a special one only on request.
struct AddedToken {
  int32_t id;
  bool special;
  bool normalized;  // looked for after normalisation, not before
};

// What a tokenizer.json says.
struct TokenizerSpec {
  std::vector<std::string> tokens;      // by id, as bytes
  std::array<int32_t, 256> byte_ids{};  // kNoToken for a byte that the vocabulary lacks
  std::vector<Merge> merges;            // first applied first
  std::vector<AddedToken> added;
  std::vector<std::string> split_patterns;  // each splits the pieces of the one before
  bool nfc = false;
  bool ignore_merges = false;          // a word that is a token skips BPE
  int32_t bos = kNoToken;              // if none, a special token is picked by its name
  bool adds_bos = false;               // its post-processor does
  bool drops_first_space = false;      // in decoding, as SentencePiece puts one before a text
  bool specials_need_library = false;  // to be found in text, as some take the spaces around them
  std::string needs_library;  // what it uses that only the `tokenizers` library encodes, if any
  std::string name = "the tokenizer";
  std::string json;  // written from the above if empty
};

// The 256 bytes with their values as ids.
TokenizerSpec byte_alphabet();

void add_special_token(TokenizerSpec& spec, const std::string& spelling);

// Whatever would make our ids differ from the library's is named in `needs_library`.
TokenizerSpec parse_tokenizer_json(std::string json, const std::string& name);

// For tokenizers trained here: one split pattern at most, and no normalisation.
std::string write_tokenizer_json(const TokenizerSpec& spec);

}  // namespace stoker
