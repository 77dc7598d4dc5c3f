#include "data/mixed_dataset.h"

#include <algorithm>

#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "data/prepare/text_cache.h"

namespace stoker {
namespace {

std::vector<Dataset> open_sources(const MixturePlan& plan, std::optional<Tokenizer> tokenizer,
                                  std::optional<int64_t> vocab) {
  std::vector<Dataset> sources(plan.paths.size());
  std::vector<std::string> texts;
  std::string unknown_ids;
  for (size_t i = 0; i < sources.size(); ++i) {
    const std::string path = only_match(plan.paths[i]);
    if (find_mixture_plan(path)) fail_input("{} is a mixture itself; list its sources", path);
    if (!is_data_folder(path)) {
      texts.push_back(plan.paths[i]);
      continue;
    }
    sources[i] = Dataset::open(path);
    if (!tokenizer) tokenizer = sources[i].tokenizer;
    if (!sources[i].tokenizer) unknown_ids = path;
  }
  if (texts.empty()) return sources;
  if (!tokenizer && !unknown_ids.empty()) {
    fail_input(
        "{} is text, and {} has no tokenizer to encode it with; put its tokenizer.json there",
        texts[0], unknown_ids);
  }
  if (!tokenizer) tokenizer = open_text(texts, std::nullopt, vocab).tokenizer;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].hash.empty()) sources[i] = open_text({plan.paths[i]}, tokenizer, vocab);
  }
  return sources;
}

// Returns the source whose tokenizer has the most ids, or the first if none has one.
const Dataset& require_alike(const std::vector<Dataset>& sources, const MixturePlan& plan) {
  const auto ids = [](const Dataset& data) { return data.token_bytes.size(); };
  const size_t lead = std::ranges::max_element(sources, {}, ids) - sources.begin();
  for (size_t i = 0; i < sources.size(); ++i) {
    const Dataset& source = sources[i];
    const auto fail = [&](const char* fault) {
      fail_input("{} and {} cannot be mixed, as {}", plan.paths[i], plan.paths[lead], fault);
    };
    if (source.train.packed_context != sources[lead].train.packed_context) {
      fail("they are not packed alike; prepare both with the same --pack, or both without");
    }
    if (!source.tokenizer) {
      if (!sources[lead].tokenizer) continue;
      note("warning: {} has no tokenizer, and its ids are taken for those of {}", plan.paths[i],
           plan.paths[lead]);
    } else if (!source.tokenizer->agrees_with(*sources[lead].tokenizer)) {
      fail("their tokenizers differ; prepare the first with --tokenizer and the second's folder");
    } else if (!std::equal(source.token_bytes.begin(), source.token_bytes.end(),
                           sources[lead].token_bytes.begin())) {
      fail("they count bytes differently; prepare both with --lossy-bytes, or both without");
    }
  }
  return sources[lead];
}

Split join(const std::vector<Dataset>& sources, Split Dataset::* split, const MixturePlan& plan) {
  Mixture mixture{.stages = plan.stages};
  TokenStream tokens;
  for (size_t i = 0; i < sources.size(); ++i) {
    const TokenStream& own = (sources[i].*split).tokens;
    mixture.sources.push_back({plan.names[i], tokens.size(), own.size()});
    tokens.append(own);
  }
  return {tokens, sources[0].train.packed_context, std::make_shared<const Mixture>(mixture)};
}

}  // namespace

Dataset open_mixture(const MixturePlan& plan, std::optional<Tokenizer> text_tokenizer,
                     std::optional<int64_t> text_vocab) {
  const std::vector<Dataset> sources = open_sources(plan, std::move(text_tokenizer), text_vocab);
  Dataset data = require_alike(sources, plan);
  data.train = join(sources, &Dataset::train, plan);
  data.val = join(sources, &Dataset::val, plan);

  Checksum sum;
  for (size_t i = 0; i < sources.size(); ++i) {
    sum.add(sources[i].hash);
    const bool used =
        std::ranges::any_of(plan.stages, [&](const Stage& s) { return s.shares[i] > 0; });
    if (used && sources[i].train.tokens.size() < 2) {
      fail_input("{} has no tokens to train on; give it the weight 0, or leave it out",
                 plan.paths[i]);
    }
    if (sources[i].val.tokens.empty())
      note("warning: {} has no tokens to validate on", plan.paths[i]);
  }
  for (const Stage& stage : plan.stages) {
    sum.add_number(stage.from_tokens);
    for (const double share : stage.shares) sum.add_number(parts_of(share));
  }
  data.hash = to_hex(sum.value());
  return data;
}

}  // namespace stoker
