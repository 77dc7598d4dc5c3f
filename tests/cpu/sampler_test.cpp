#include "infer/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_device.h"
#include "core/error.h"
#include "core/text.h"
#include "cpu/small_models.h"
#include "runtime/engine.h"

namespace stoker::testing {
namespace {

double loss_of(std::span<const float> logits, int32_t target) {
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  return std::log(total) - logits[target];
}

TEST(CachedDecoder, PiecesOfAnySizeGiveTheLossesOfAWholeSequence) {
  std::vector<std::string> families = kFamilies;
  families.emplace_back("nanochat");  // which shifts its embeddings
  for (const std::string& family : families) {
    ModelConfig config = small_model(family);
    config.context = 700;
    const auto device = open_cpu_device();
    Engine engine(*device, plan_run({.model = config, .length = 700, .step_sequences = 1},
                                    device->select_kernels({})));
    for (const Parameter& parameter : engine.plan().weights.parameters.list()) {
      engine.write(parameter.in(Region::master), lively_weights(parameter));
    }
    const std::vector<int32_t> tokens = random_tokens(700, config);
    const std::vector<float> losses = engine.row_losses(tokens, tokens);

    CachedDecoder decoder(config, lively_weights);
    decoder.restart(700);
    size_t fed = 0;
    for (const size_t piece : {1, 1, 70, 1, 3, 600, 23, 1}) {
      const auto logits = decoder.feed(std::span(tokens).subspan(fed, piece));
      fed += piece;
      EXPECT_NEAR(loss_of(logits, tokens[fed - 1]), losses[fed - 1], 2e-5) << family << " " << fed;
    }
    EXPECT_EQ(decoder.room(), 0);
  }
}

TEST(DrawToken, FollowsTemperatureTopKAndTopP) {
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  const std::vector<std::pair<SampleOptions, std::array<double, 4>>> cases{
      {{.temperature = 1}, {0.1, 0.4, 0.2, 0.3}},
      {{.temperature = 0.5}, {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0}},
      {{.temperature = 0}, {0, 1, 0, 0}},
      {{.temperature = 1e-300}, {0, 1, 0, 0}},
      {{.temperature = 1, .top_k = 3}, {0, 4 / 9.0, 2 / 9.0, 3 / 9.0}},
      {{.temperature = 1, .top_k = 99, .top_p = 0.5}, {0, 4 / 7.0, 0, 3 / 7.0}},
      {{.temperature = 1, .top_k = 2, .top_p = 0.5}, {0, 1, 0, 0}}};
  Random random(0);
  for (const auto& [options, shares] : cases) {
    std::array<double, 4> seen{};
    for (int draw = 0; draw < 20000; ++draw) seen.at(draw_token(logits, options, random)) += 5e-5;
    for (int id = 0; id < 4; ++id) EXPECT_NEAR(seen[id], shares[id], shares[id] == 0 ? 0 : 0.015);
  }
  EXPECT_THROW(draw_token(std::vector{0.0F, NAN}, {}, random), RunError);
}

TEST(Sampler, ASeedFixesTheTokensEvenPastTheContext) {
  ModelConfig config = small_model("gpt2");
  for (const int64_t context : {1, 8}) {
    config.context = context;
    Sampler sampler(config, lively_weights);
    const auto tokens = [&](int64_t seed) {
      return sampler.continue_tokens(std::vector{5}, {.tokens = 30, .seed = seed}).tokens;
    };
    EXPECT_EQ(tokens(1).size(), 30);
    EXPECT_EQ(tokens(1), tokens(1));
    EXPECT_NE(tokens(1), tokens(2));
  }
}

TEST(Sampler, ALongPromptLosesItsStart) {
  const ModelConfig config = small_model("llama");
  Sampler sampler(config, lively_weights);
  const std::vector<int32_t> prompt = random_tokens(config.context + 9, config);
  const Sample cut = sampler.continue_tokens(prompt, {.tokens = 5});
  const Sample whole = sampler.continue_tokens(std::span(prompt).subspan(9), {.tokens = 5});
  EXPECT_EQ(cut.prompt_tokens_cut, 9);
  EXPECT_EQ(whole.prompt_tokens_cut, 0);
  EXPECT_EQ(cut.tokens, whole.tokens);
}

TEST(Sampler, ADocumentSeparatorHidesWhatCameBefore) {
  ModelConfig config = small_model("llama");
  config.document_separator = 7;
  Sampler sampler(config, lively_weights);
  EXPECT_EQ(sampler.continue_tokens(std::vector{1, 2, 7, 3}, {.tokens = 9}).tokens,
            sampler.continue_tokens(std::vector{7, 3}, {.tokens = 9}).tokens);
}

TEST(Sampler, StreamsValidUtf8AndOnlyTokensThatExist) {
  const Tokenizer bytes = Tokenizer::bytes();
  Sampler sampler(small_model("llama"), lively_weights);
  std::string streamed;
  const Sample sample = sampler.continue_text(bytes, "é", {.tokens = 400, .temperature = 9},
                                              [&](std::string_view piece) {
                                                EXPECT_EQ(repair_utf8(piece), piece);
                                                streamed += piece;
                                              });
  std::string raw;
  for (const int32_t token : sample.tokens) raw += token == 256 ? "\n\n" : bytes.token(token);
  EXPECT_LE(std::ranges::max(sample.tokens), 256);
  EXPECT_EQ(streamed, repair_utf8(raw));
  EXPECT_EQ(streamed, sample.text);
}

TEST(Sampler, RefusesBadOptionsAndTokens) {
  Sampler sampler(small_model("llama"), lively_weights);
  for (const SampleOptions options : {SampleOptions{.tokens = -1},
                                      {.temperature = NAN},
                                      {.top_k = -1},
                                      {.top_p = 0},
                                      {.top_p = 1.5}}) {
    EXPECT_THROW(sampler.continue_tokens(std::vector{1}, options), InputError);
  }
  EXPECT_THROW(sampler.continue_tokens(std::vector{263}, {}), InputError);
  EXPECT_THROW(sampler.continue_tokens({}, {}), InputError);
}

}  // namespace
}  // namespace stoker::testing
