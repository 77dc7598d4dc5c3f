#include "formats/questions.h"

#include <algorithm>

#include "core/files.h"
#include "core/spelling.h"
#include "core/text.h"
#include "data/tokenizer/encoder.h"
#include "formats/json_view.h"
#include "formats/llmc/header.h"

namespace stoker {
namespace {

constexpr int32_t kRecordStart = 65535;

void check(const Question& question, int64_t vocab, const std::string& where) {
  if (question.label < 0 || question.label >= std::ssize(question.endings)) {
    fail_input("{} needs a label that counts its {} endings from 0; a test split has none", where,
               question.endings.size());
  }
  const auto check_tokens = [&](const std::vector<int32_t>& tokens) {
    if (tokens.empty()) fail_input("{} has an empty context or ending; remove it", where);
    if (const int32_t id = std::ranges::max(tokens); id >= vocab) {
      fail_input("{} has the token {}, and the model has {} ids; use the model's tokenizer", where,
                 id, vocab);
    }
  };
  check_tokens(question.context);
  std::ranges::for_each(question.endings, check_tokens);
}

std::vector<Question> parse_records(std::string_view file, int64_t vocab, const std::string& name) {
  const int32_t count = llmc::read_header(file, llmc::kEvaluationMagic, {1}, "evaluation", name)[2];
  file.remove_prefix(llmc::kHeaderBytes);
  std::vector<Question> questions;
  while (std::ssize(questions) < count) {
    const std::string where = fmt::format("{}, record {},", name, questions.size() + 1);
    const auto word = [&]() -> int32_t {
      uint16_t value = 0;
      if (file.size() < sizeof(value)) fail_input("{} is cut short; copy the file again", where);
      std::memcpy(&value, file.data(), sizeof(value));
      file.remove_prefix(sizeof(value));
      return value;
    };
    const auto tokens = [&] {
      std::vector<int32_t> list;
      for (int32_t left = word(); left > 0; --left) list.push_back(word());
      return list;
    };
    const int64_t before = std::ssize(file);
    const bool marked = word() == kRecordStart;
    const int32_t record_bytes = word();
    word();  // its index
    Question question{.label = word()};
    const int32_t endings = word();
    question.context = tokens();
    while (std::ssize(question.endings) < endings) question.endings.push_back(tokens());
    if (!marked || before - std::ssize(file) != record_bytes) {
      fail_input("{} is damaged; write the file again", where);
    }
    check(question, vocab, where);
    questions.push_back(std::move(question));
  }
  return questions;
}

// The hub's copy of HellaSwag has its labels as strings.
int64_t label_of(const JsonView& label) {
  const std::string text = label.text().value_or("");
  const bool digit = text.size() == 1 && text[0] >= '0' && text[0] <= '9';
  return digit ? text[0] - '0' : label.integer().value_or(-1);
}

std::vector<Question> parse_lines(std::string_view text, const Tokenizer& tokenizer, int64_t vocab,
                                  const std::string& name) {
  Encoder encoder(tokenizer.model());
  std::vector<Question> questions;
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (trimmed(line).empty()) continue;
    const std::string where = fmt::format("{}, line {},", name, number);
    const auto encode = [&](const char* before, const JsonView& value) {
      if (!value.text()) fail_input("{} needs the text `ctx` and the texts `endings`", where);
      std::vector<int32_t> ids;
      encoder.encode(before + *value.text(), ids, {.continues = *before != '\0'});
      return ids;
    };
    const JsonView record = JsonView::parse(line, where);
    Question question{.context = encode("", record["ctx"]), .label = label_of(record["label"])};
    for (const JsonView& ending : record["endings"].elements()) {
      question.endings.push_back(encode(" ", ending));
    }
    check(question, vocab, where);
    questions.push_back(std::move(question));
  }
  return questions;
}

}  // namespace

std::vector<Question> parse_questions(std::string_view file,
                                      const std::optional<Tokenizer>& tokenizer, int64_t vocab,
                                      const std::string& name) {
  const bool binary = llmc::has_magic(file, llmc::kEvaluationMagic);
  if (!binary && !tokenizer) {
    fail_input(
        "{} is not an llm.c evaluation file, and text needs a tokenizer, which the model lacks",
        name);
  }
  std::vector<Question> questions = binary
                                        ? parse_records(file, vocab, name)
                                        : parse_lines(decode_text(file), *tokenizer, vocab, name);
  if (questions.empty()) fail_input("{} holds no question; check the path", name);
  return questions;
}

std::vector<Question> load_questions(const std::string& path,
                                     const std::optional<Tokenizer>& tokenizer, int64_t vocab) {
  return parse_questions(read_file(path, kMostQuestionBytes), tokenizer, vocab, path);
}

}  // namespace stoker
