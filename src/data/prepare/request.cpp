#include "data/prepare/request.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/hub.h"

namespace stoker {
namespace {

// A shell makes line ends hard to type. Any other backslash stands for itself.
std::string unescaped(std::string_view typed) {
  constexpr std::string_view kLetters = "ntf\\";
  constexpr std::string_view kMeanings = "\n\t\f\\";
  std::string text;
  for (size_t at = 0; at < typed.size(); ++at) {
    const bool escapes = typed[at] == '\\' && at + 1 < typed.size() &&
                         kLetters.find(typed[at + 1]) != std::string_view::npos;
    text += escapes ? kMeanings[kLetters.find(typed[++at])] : typed[at];
  }
  return repair_utf8(text);
}

void download_inputs(std::optional<int64_t> shards, PrepareOptions& options) {
  if (shards && (*shards < 1 || std::ranges::none_of(options.inputs, is_hub_data))) {
    fail_input("--shards needs a count of 1 or more, and an input that starts with hf://datasets/");
  }
  options.inputs = with_hub_data_downloaded(options.inputs, shards, options.val_inputs);
  options.val_inputs = with_hub_data_downloaded(options.val_inputs, std::nullopt, {});
}

}  // namespace

PrepareSummary prepare_as_requested(PrepareRequest request) {
  PrepareOptions& options = request.options;
  options.read.conversations = lower_case(request.format) == "chat";
  if (!options.read.conversations) options.read.format = format_named(request.format);
  if (request.separator) options.read.separator = unescaped(*request.separator);
  if (request.tokenizer) options.tokenizer = Tokenizer::load(*request.tokenizer);
  if (lower_case(request.recipe) == "autoresearch") {
    apply_autoresearch_recipe(options);
  } else if (!request.recipe.empty()) {
    fail_input("the only --recipe is autoresearch, not \"{}\"", request.recipe);
  }
  download_inputs(request.shards, options);
  return prepare(options);
}

}  // namespace stoker
