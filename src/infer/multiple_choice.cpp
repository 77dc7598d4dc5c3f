#include "infer/multiple_choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/log.h"
#include "core/progress.h"

namespace stoker {
namespace {

struct Row {
  const std::vector<int32_t>* context;
  const std::vector<int32_t>* ending;
};

int64_t longest_ending(const Question& question) {
  return std::ssize(*std::ranges::max_element(question.endings, {}, &std::vector<int32_t>::size));
}

// The last token is only ever a target.
int64_t length_of(const Question& question) {
  return std::ssize(question.context) + longest_ending(question) - 1;
}

// Only the ending's tokens become targets.
void lay_out(const Row& row, std::span<int32_t> inputs, std::span<int32_t> targets) {
  const int64_t kept =
      std::min(std::ssize(*row.context), std::ssize(inputs) + 1 - std::ssize(*row.ending));
  std::copy(row.context->end() - kept, row.context->end(), inputs.begin());
  std::copy(row.ending->begin(), row.ending->end() - 1, inputs.begin() + kept);
  std::ranges::copy(*row.ending, targets.begin() + kept - 1);
}

// Sets each row's mean loss.
void run_pass(Engine& engine, std::span<const Row> rows, std::span<double> means) {
  const int64_t length = engine.plan().request.length;
  std::vector<int32_t> inputs(rows.size() * length, 0);
  std::vector<int32_t> targets(inputs.size(), -1);
  for (size_t i = 0; i < rows.size(); ++i) {
    lay_out(rows[i], std::span(inputs).subspan(i * length, length),
            std::span(targets).subspan(i * length, length));
  }
  const std::vector<float> losses = engine.row_losses(inputs, targets);
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto own = std::span(losses).subspan(i * length, length);
    const double sum = std::accumulate(own.begin(), own.end(), 0.0);
    if (!std::isfinite(sum)) fail_run("the model gives an ending a loss of {}", sum);
    means[i] = sum / static_cast<double>(rows[i].ending->size());
  }
}

}  // namespace

int64_t length_needed(std::span<const Question> questions) {
  int64_t length = 1;
  for (const Question& question : questions) length = std::max(length, length_of(question));
  return length;
}

void check_questions_fit(std::span<const Question> questions, int64_t length) {
  int64_t cut = 0;
  for (const Question& question : questions) {
    if (longest_ending(question) > length) {
      fail_input("question {} has an ending of {} tokens, and sequences hold {}; use longer ones",
                 &question - questions.data() + 1, longest_ending(question), length);
    }
    cut += length_of(question) > length ? 1 : 0;
  }
  if (cut == 0) return;
  note("warning: {} of {} questions are over {} tokens, and lose the start of their context", cut,
       questions.size(), length);
}

std::optional<ChoiceScores> score_questions(Engine& engine, std::span<const Question> questions,
                                            const std::function<bool()>& interrupted) {
  std::vector<Row> rows;
  for (const Question& question : questions) {
    for (const auto& ending : question.endings) rows.push_back({&question.context, &ending});
  }
  Progress progress("scoring questions");
  const auto micro_batch = static_cast<size_t>(engine.plan().request.micro_batch);
  Ranks& ranks = engine.ranks();
  std::vector<double> means(rows.size());
  for (size_t round = 0; round < rows.size(); round += ranks.count() * micro_batch) {
    if (ranks.any(interrupted && interrupted())) return std::nullopt;
    const size_t first = round + ranks.rank() * micro_batch;
    if (first >= rows.size()) break;
    const size_t count = std::min(micro_batch, rows.size() - first);
    run_pass(engine, std::span(rows).subspan(first, count), std::span(means).subspan(first));
    progress.update(static_cast<double>(first + count) / static_cast<double>(rows.size()));
  }
  means = ranks.sum(means);

  ChoiceScores scores{.questions = std::ssize(questions)};
  auto own = means.begin();
  for (const Question& question : questions) {
    const auto end = own + std::ssize(question.endings);
    scores.correct += std::min_element(own, end) - own == question.label ? 1 : 0;
    scores.right_ending_loss += own[question.label] / static_cast<double>(questions.size());
    own = end;
  }
  return scores;
}

}  // namespace stoker
