#include "formats/core_tasks.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/log.h"
#include "core/python.h"
#include "formats/json_view.h"

namespace stoker {
namespace {

using Tokens = std::vector<int32_t>;

// How many tokens all the texts have in common, from where `start_of` starts them.
int64_t shared_tokens(const std::vector<Tokens>& texts, const auto& start_of) {
  const auto first = start_of(texts.front());
  int64_t count = std::ssize(texts.front());
  for (const Tokens& text : texts) {
    const auto last = first + std::min(count, std::ssize(text));
    count = std::mismatch(first, last, start_of(text)).first - first;
  }
  return count;
}

// A completion's texts are the whole, and then the part before the answer.
CoreQuestion question_of(std::vector<Tokens> texts, const std::string& kind, int64_t right) {
  const int64_t start = shared_tokens(texts, [](const Tokens& text) { return text.begin(); });
  const int64_t end = shared_tokens(texts, [](const Tokens& text) { return text.rbegin(); });
  if (kind == "language_modeling") texts.pop_back();
  CoreQuestion question{.right = right};
  for (Tokens& text : texts) {
    const int64_t size = std::ssize(text);
    // Nothing predicts the first token, so a schema whose texts are all alike has no answer.
    const int64_t scored = kind != "schema" ? size - start : end < size ? end : 0;
    question.candidates.push_back({std::move(text), scored});
  }
  return question;
}

std::string plain_name(std::string label) {
  std::ranges::replace_if(
      label, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return label;
}

}  // namespace

std::vector<CoreTask> load_core_tasks(const std::string& path,
                                      const std::optional<Tokenizer>& tokenizer, int64_t vocab,
                                      int64_t most_questions) {
  if (!tokenizer) {
    fail_input(
        "CORE's questions are text, and there is no tokenizer; put the model's tokenizer.json "
        "beside it, or in the data folder");
  }
  if (tokenizer->vocab_size() > vocab) {
    fail_input("CORE needs all {} ids of the tokenizer, and model.vocab is {}; raise it",
               tokenizer->vocab_size(), vocab);
  }
  std::vector<CoreTask> tasks;
  std::string kind;
  PythonHelper helper({"core", path, std::to_string(most_questions)}, "reading " + path);
  for (const std::string& line : helper.lines()) {
    const JsonView record = JsonView::parse(line, path);
    if (const std::optional<std::string> label = record["task"].text()) {
      kind = record["kind"].text().value();
      tasks.push_back(
          {plain_name(*label), record["chance"].number().value(), kind == "language_modeling"});
      continue;
    }
    std::vector<Tokens> texts;
    for (const JsonView& prompt : record["prompts"].elements()) {
      Tokens& text = texts.emplace_back(tokenizer->encode(prompt.text().value()));
      text.insert(text.begin(), tokenizer->bos());
    }
    tasks.back().questions.push_back(
        question_of(std::move(texts), kind, record["right"].integer().value()));
  }
  return tasks;
}

}  // namespace stoker
