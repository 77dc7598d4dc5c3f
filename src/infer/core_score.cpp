#include "infer/core_score.h"

#include <algorithm>

#include "core/log.h"
#include "infer/answer_scorer.h"

namespace stoker {
namespace {

std::vector<const Candidate*> candidates_of(std::span<const CoreTask> tasks, bool completions) {
  std::vector<const Candidate*> candidates;
  for (const CoreTask& task : tasks) {
    if (task.is_completion != completions) continue;
    for (const CoreQuestion& question : task.questions) {
      for (const Candidate& candidate : question.candidates) candidates.push_back(&candidate);
    }
  }
  return candidates;
}

// As in nanochat, a candidate with no answer of its own is picked if it is the first, and never
// otherwise: nothing is less than its NaN, and its NaN is less than nothing.
bool is_right(const CoreTask& task, const CoreQuestion& question, std::span<const double> scores) {
  if (task.is_completion) return scores.front() == 0;
  return std::min_element(scores.begin(), scores.end()) - scores.begin() == question.right;
}

}  // namespace

std::optional<Figures> score_core(Engine& engine, const Target& target,
                                  std::span<const CoreTask> tasks,
                                  const std::function<bool()>& interrupted) {
  const auto losses =
      score_answers(engine, target, candidates_of(tasks, false), AnswerScore::loss, interrupted);
  if (!losses) return std::nullopt;
  const auto rivals =
      score_answers(engine, target, candidates_of(tasks, true), AnswerScore::rivals, interrupted);
  if (!rivals) return std::nullopt;

  std::span<const double> losses_left = *losses, rivals_left = *rivals;
  Figures accuracies;
  double core = 0;
  for (const CoreTask& task : tasks) {
    std::span<const double>& left = task.is_completion ? rivals_left : losses_left;
    double right = 0;
    for (const CoreQuestion& question : task.questions) {
      right += is_right(task, question, left.first(question.candidates.size())) ? 1 : 0;
      left = left.subspan(question.candidates.size());
    }
    const double accuracy = right / static_cast<double>(task.questions.size());
    accuracies.add("core_" + task.name, accuracy, 6);
    core += (accuracy - task.chance) / (1 - task.chance) / static_cast<double>(tasks.size());
  }
  return Figures().add("core", core, 6).add_all(accuracies);
}

void check_core_fits(std::span<const CoreTask> tasks, const ModelConfig& model) {
  const auto is_long = [&](const Candidate& text) {
    return std::ssize(text.tokens) - 1 > longest_text(model);
  };
  int64_t cut = 0;
  for (const CoreTask& task : tasks) {
    for (const CoreQuestion& question : task.questions) {
      cut += std::ranges::any_of(question.candidates, is_long) ? 1 : 0;
    }
  }
  if (cut == 0) return;
  note("warning: {} of CORE's questions are over {} tokens, and lose their start", cut,
       longest_text(model));
}

}  // namespace stoker
