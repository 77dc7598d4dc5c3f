#include "infer/answer_scorer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "compile/compiler.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/progress.h"
#include "infer/first_head.h"
#include "model/captured.h"

namespace stoker {
namespace {

constexpr int64_t kShortestPass = 32;
constexpr int64_t kGpuPassTokens = 16'384;
constexpr int64_t kCpuPassTokens = 2048;
constexpr int64_t kContextsReached = 10;  // as in nanochat

// In two steps, as no kernel's block holds a row of every vocabulary.
Expr row_sum(Expr x) { return sum(sum(x, std::gcd(x.cols(), int64_t{128}))); }

// Of equally likely tokens, the lowest id is picked.
Expr rivals(ir::Graph& graph, const ir::Node& head) {
  const Expr targets{&graph, head.in[2]};
  const Expr logits = ir::matmul({&graph, head.in[0]}, {&graph, head.in[1]}, "head");
  const Expr ids = column(graph, logits.cols());
  const Expr own = row_sum(where(equal(ids, targets), logits, 0.0));
  const Expr beats = where(equal(logits, own), ids < targets, 1.0 - (logits < own));
  return row_sum(where(ids < head.a, beats, 0.0));
}

ir::Graph scoring_graph(const ModelConfig& model, AnswerScore score) {
  ir::Graph graph = trace_for_evaluation(model).graph;
  const ir::Id id = first_head(graph);
  const ir::Node head = graph[id];
  graph.roots = {score == AnswerScore::loss ? id : rivals(graph, head).id};
  return graph;
}

// Passes over sequences of one length.
class Passes {
 public:
  Passes(Engine& engine, const Target& target, const ir::Graph& model, int64_t length,
         int64_t texts)
      : device_(&engine.device()), bindings_(engine.bindings()), length_(length) {
    const int64_t idle_bytes = engine.plan().arena_bytes;
    const int64_t free_bytes =
        engine.ranks().least(std::max(idle_bytes, device_->free_bytes() / 2));
    rows_ =
        std::clamp<int64_t>((device_->card() ? kGpuPassTokens : kCpuPassTokens) / length, 1, texts);
    for (;; rows_ /= 2) {
      Frame frame{.tokens = rows_ * length, .length = length, .fuse = engine.plan().request.fuse};
      for (int64_t number = 0; number <= kModelInputs; ++number) frame.bound.push_back(io(number));
      schedule_ = compile_forward(model, frame, target);
      bindings_.plan = plan_memory(schedule_, target);
      if (rows_ == 1 || bindings_.plan.arena_bytes <= free_bytes) break;
    }
    if (bindings_.plan.arena_bytes > idle_bytes) {
      arena_ = device_->allocate(bindings_.plan.arena_bytes);
      bindings_.arena = arena_.get();
    }
    const int64_t io_bytes = io(kModelInputs + 1).offset * size_of(DType::i32);
    io_ = device_->allocate(io_bytes);
    device_->fill(io_.get(), 0, io_bytes);
    bindings_.regions.at(static_cast<size_t>(Region::io)) = io_.get();
    device_->prepare({&schedule_});
    program_ = device_->compile(schedule_, bindings_);
  }

  int64_t rows() const { return rows_; }

  // At most rows() texts.
  std::vector<double> run(const std::vector<const Candidate*>& texts) {
    std::vector<int32_t> inputs(rows_ * length_, 0), targets(inputs.size(), -1);
    for (int64_t row = 0; row < std::ssize(texts); ++row) {
      const std::span kept = std::span(texts[row]->tokens).last(inputs_of(*texts[row]) + 1);
      std::copy(kept.begin(), kept.end() - 1, &inputs[row * length_]);
      std::copy(kept.begin() + 1, kept.end(), &targets[row * length_]);
    }
    std::vector<float> scores(inputs.size());
    const Tensor result = bindings_(io(kModelInputs));
    device_->copy(bindings_(io(kTokensInput)).data, inputs.data(), result.bytes());
    device_->copy(bindings_(io(kTargetsInput)).data, targets.data(), result.bytes());
    program_->run();
    device_->copy(scores.data(), result.data, result.bytes());
    device_->synchronize();

    std::vector<double> means;
    for (int64_t row = 0; row < std::ssize(texts); ++row) {
      const int64_t size = inputs_of(*texts[row]), scored = std::min(texts[row]->scored, size);
      const auto end = scores.begin() + row * length_ + size;
      const double sum = std::accumulate(end - scored, end, 0.0);
      if (!std::isfinite(sum)) fail_run("the model gives an answer a loss of {}", sum);
      means.push_back(sum / static_cast<double>(scored));
    }
    return means;
  }

 private:
  int64_t inputs_of(const Candidate& text) const {
    return std::min(std::ssize(text.tokens) - 1, length_);
  }

  // The model's inputs, and then its result.
  Value io(int64_t number) const {
    const int64_t tokens = rows_ * length_;
    return in_region(Region::io, number < kModelInputs ? DType::i32 : DType::f32,
                     number * round_up(tokens, 64), tokens, 1);
  }

  Device* device_;
  Bindings bindings_;
  int64_t length_;
  int64_t rows_ = 0;
  Graph schedule_{DType::f32};
  Allocation io_, arena_;
  std::unique_ptr<Program> program_;
};

}  // namespace

int64_t longest_text(const ModelConfig& model) {
  return model.context * (model.positions == Positions::learned ? 1 : kContextsReached);
}

std::optional<std::vector<double>> score_answers(Engine& engine, const Target& target,
                                                 std::span<const Candidate* const> candidates,
                                                 AnswerScore score,
                                                 const std::function<bool()>& interrupted) {
  const ModelConfig& model = engine.plan().request.model;
  std::map<int64_t, std::vector<size_t>> by_length;
  for (size_t index = 0; index < candidates.size(); ++index) {
    const auto length = static_cast<int64_t>(std::bit_ceil(candidates[index]->tokens.size() - 1));
    by_length[std::min(std::max(length, kShortestPass), longest_text(model))].push_back(index);
  }
  engine.row_losses({}, {});  // brings the weights that kernels read up to date

  const ir::Graph graph = scoring_graph(model, score);
  Ranks& ranks = engine.ranks();
  Progress progress("scoring answers");
  double done = 0;
  std::vector<double> means(candidates.size());
  for (const auto& [length, indices] : by_length) {
    const int64_t count = std::ssize(indices);
    Passes passes(engine, target, graph, length, count);
    for (int64_t round = 0; round < count; round += ranks.count() * passes.rows()) {
      if (ranks.any(interrupted && interrupted())) return std::nullopt;
      const int64_t first = round + ranks.rank() * passes.rows();
      if (first >= count) break;
      const auto own = std::span(indices).subspan(first, std::min(passes.rows(), count - first));
      std::vector<const Candidate*> texts;
      for (const size_t index : own) texts.push_back(candidates[index]);
      const std::vector<double> scores = passes.run(texts);
      for (size_t row = 0; row < own.size(); ++row) means[own[row]] = scores[row];
      progress.update((done + static_cast<double>(first)) / static_cast<double>(means.size()));
    }
    done += static_cast<double>(count);
  }
  return ranks.sum(means);
}

}  // namespace stoker
