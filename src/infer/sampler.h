#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/random.h"
#include "data/tokenizer.h"
#include "infer/cached_decoder.h"

namespace stoker {

struct SampleOptions {
  int64_t tokens = 200;
  double temperature = 0.8;  // 0: always the likeliest token
  int64_t top_k = 0;         // 0: all
  double top_p = 1;          // of what top_k leaves
  int64_t seed = 0;
  bool bos = true;              // goes before the prompt's text
  bool stop_at_end = false;     // of the document; otherwise a blank line and another one follow
  bool ignore_end = false;      // go on where a published model's settings say to stop
  bool special_tokens = false;  // their spellings in the prompt are those tokens, not text
};

// Throws InputError, naming the option.
void validate(const SampleOptions& options);

int32_t draw_token(std::span<const float> logits, const SampleOptions& options, Random& random);

struct Sample {
  std::vector<int32_t> tokens;    // those generated
  std::string text;               // likewise; valid UTF-8, and empty without a tokenizer
  int64_t prompt_tokens_cut = 0;  // from the start of a prompt longer than the context
};

// Generates on the CPU. When the context is full, it goes on from the latest half of it.
class Sampler {
 public:
  using OnText = std::function<void(std::string_view)>;

  Sampler(const ModelConfig& config, const ReadParameter& read);

  Sample continue_tokens(std::span<const int32_t> prompt, const SampleOptions& options);

  // The prompt starts a document. `on_text` gets the text as it appears, in whole characters.
  Sample continue_text(const Tokenizer& tokenizer, std::string_view prompt,
                       const SampleOptions& options, const OnText& on_text = {});

  // The assistant's next turn, through the tokenizer's chat template.
  Sample answer(const Tokenizer& tokenizer, std::span<const Message> messages,
                const SampleOptions& options, const OnText& on_text = {});

 private:
  Sample generate_text(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                       bool starts_text, const SampleOptions& options, const OnText& on_text);

  // Draws among the first `choices` ids, until `goes_on` refuses one.
  Sample generate(std::span<const int32_t> prompt, const SampleOptions& options, int64_t choices,
                  const std::function<bool(int32_t)>& goes_on);
  std::span<const float> restart(std::span<const int32_t> tokens, int64_t still_to_draw);

  ModelConfig config_;
  CachedDecoder decoder_;
};

}  // namespace stoker
