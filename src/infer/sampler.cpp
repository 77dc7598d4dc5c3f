#include "infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/text.h"

namespace stoker {
namespace {

std::span<const int32_t> latest(std::span<const int32_t> tokens, int64_t count) {
  return tokens.last(std::min(std::ssize(tokens), count));
}

// A model with an end token of its own may write other special tokens within a document.
bool ends_sample(const Tokenizer& tokenizer, int32_t token, const SampleOptions& options) {
  if (tokenizer.stops_at(token) && !options.ignore_end) return true;
  if (!options.stop_at_end || !tokenizer.is_special(token)) return false;
  return !tokenizer.end() || token == tokenizer.end() || token == tokenizer.bos();
}

}  // namespace

void validate(const SampleOptions& options) {
  if (options.tokens < 0) fail_input("--tokens must be 0 or more, not {}", options.tokens);
  if (!(options.temperature >= 0)) {
    fail_input("--temperature must be 0 (always the likeliest token) or more, not {}",
               options.temperature);
  }
  if (options.top_k < 0) fail_input("--top-k must be 0 (all) or more, not {}", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1)) {
    fail_input("--top-p must be above 0 and at most 1, not {}", options.top_p);
  }
}

int32_t draw_token(std::span<const float> logits, const SampleOptions& options, Random& random) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    fail_run("the model's logits are not finite: its weights are damaged, or training diverged");
  }
  const auto best = std::ranges::max_element(logits);
  if (options.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto likelier = [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  if (options.top_k > 0 && options.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + options.top_k, likelier);
    ids.resize(options.top_k);
  } else if (options.top_p < 1) {
    std::ranges::sort(ids, likelier);
  }

  std::vector<double> running_odds;
  double total = 0;
  for (const int32_t id : ids) {
    running_odds.push_back(total += std::exp((logits[id] - *best) / options.temperature));
  }
  const auto last_kept = std::ranges::lower_bound(running_odds, options.top_p * total);
  const auto drawn =
      std::upper_bound(running_odds.begin(), last_kept, random.uniform() * *last_kept);
  return ids[drawn - running_odds.begin()];
}

Sampler::Sampler(const ModelConfig& config, const ReadParameter& read)
    : config_(config), decoder_(config, read) {}

std::span<const float> Sampler::restart(std::span<const int32_t> tokens, int64_t still_to_draw) {
  const auto separator = std::find(tokens.rbegin(), tokens.rend(), config_.document_separator);
  tokens = latest(tokens, separator - tokens.rbegin() + 1);
  const int64_t size = std::ssize(tokens);
  decoder_.restart(size + std::min(still_to_draw - 1, config_.context - size));
  return decoder_.feed(tokens);
}

Sample Sampler::generate(std::span<const int32_t> prompt, const SampleOptions& options,
                         int64_t choices, const std::function<bool(int32_t)>& goes_on) {
  validate(options);
  if (prompt.empty()) fail_input("the prompt is empty; this model needs at least one token");
  Sample sample;
  sample.prompt_tokens_cut = std::max<int64_t>(std::ssize(prompt) - config_.context, 0);
  std::vector<int32_t> history(prompt.begin(), prompt.end());
  Random random(options.seed, "sample");
  for (int64_t left = options.tokens; left > 0; --left) {
    std::span<const float> logits;
    if (sample.tokens.empty()) {
      logits = restart(latest(history, config_.context), left);
    } else if (decoder_.room() == 0 || history.back() == config_.document_separator) {
      logits = restart(latest(history, (config_.context + 1) / 2), left);
    } else {
      logits = decoder_.feed(latest(history, 1));
    }
    const int32_t token = draw_token(logits.first(choices), options, random);
    if (!goes_on(token)) break;
    history.push_back(token);
    sample.tokens.push_back(token);
  }
  return sample;
}

Sample Sampler::continue_tokens(std::span<const int32_t> prompt, const SampleOptions& options) {
  return generate(prompt, options, config_.vocab, [](int32_t) { return true; });
}

Sample Sampler::continue_text(const Tokenizer& tokenizer, std::string_view prompt,
                              const SampleOptions& options, const OnText& on_text) {
  std::vector<int32_t> tokens =
      tokenizer.encode(prompt, {.special_tokens = options.special_tokens});
  // A model of bare bytes has no BOS.
  if ((options.bos || tokens.empty()) && tokenizer.bos() < config_.vocab) {
    tokens.insert(tokens.begin(), tokenizer.bos());
  }
  return generate_text(tokenizer, tokens, prompt.empty(), options, on_text);
}

Sample Sampler::answer(const Tokenizer& tokenizer, std::span<const Message> messages,
                       const SampleOptions& options, const OnText& on_text) {
  const std::vector<int32_t> tokens =
      tokenizer.encode_chat(messages, {.special_tokens = options.special_tokens});
  SampleOptions one_turn = options;
  one_turn.stop_at_end |=
      !options.ignore_end && !tokenizer.stops_at(tokenizer.end().value_or(tokenizer.bos()));
  return generate_text(tokenizer, tokens, true, one_turn, on_text);
}

Sample Sampler::generate_text(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                              bool starts_text, const SampleOptions& options,
                              const OnText& on_text) {
  std::string text;
  std::string pending;
  const auto release = [&](size_t bytes) {
    const std::string piece = repair_utf8(std::string_view(pending).substr(0, bytes));
    pending.erase(0, bytes);
    text += piece;
    if (on_text && !piece.empty()) on_text(piece);
  };
  const int64_t choices = std::min(config_.vocab, tokenizer.vocab_size());
  Sample sample = generate(prompt, options, choices, [&](int32_t token) {
    if (ends_sample(tokenizer, token, options)) return false;
    if (token == tokenizer.bos()) {
      pending += "\n\n";
    } else {
      pending += starts_text ? tokenizer.decode({&token, 1}) : std::string(tokenizer.token(token));
    }
    starts_text = token == tokenizer.bos();
    release(complete_utf8_prefix(pending));
    return true;
  });
  release(pending.size());
  sample.text = std::move(text);
  return sample;
}

}  // namespace stoker
