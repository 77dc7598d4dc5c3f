#include "compile/call/whole_model.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "ir/rewriter.h"

namespace stoker {
namespace {

using ir::Id;
using ir::Op;

[[noreturn]] void refuse_batch_work(const ir::Node& node) {
  fail_input(
      "the model's {}{} works on a sum over the whole batch, which a step splits into passes. Make "
      "the loss a sum of means over the tokens, or use stoker.compile in a loop of your own",
      name_of(node.op), node.origin.label.empty() ? "" : " at " + node.origin.label);
}

bool sums_tokens(const ir::Graph& graph, const ir::Node& node) {
  return node.op == Op::total && graph[node.in[0]].shape.rows == ir::kTokens;
}

// Turns a mean loss into the term that each token adds to it.
class TokenLoss {
 public:
  TokenLoss(Outline& outline, int64_t tokens)
      : graph_(outline.graph), learns_(outline.learns()), tokens_(static_cast<double>(tokens)) {
    for (Id id = 0; id < graph_.size(); ++id) {
      const auto inherits = [&](Id in) { return static_cast<bool>(spans_batch_[in]); };
      spans_batch_.push_back(sums_tokens(graph_, graph_[id]) ||
                             std::ranges::any_of(graph_[id].in, inherits));
    }
  }

  Id of(Id root) {
    const ir::Shape shape = graph_[root].shape;
    if (shape.cols != 1 || (shape.rows != 1 && shape.rows != ir::kTokens)) {
      fail_input("the model gives a {} result; it must give a mean loss, or a loss for each token",
                 to_string(shape));
    }
    graph_.origin = graph_[root].origin;
    return broadcast(term({&graph_, root}, 1), {ir::kTokens, 1}).id;
  }

 private:
  Expr term(Expr x, double share) {
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): adding nodes moves them
    const ir::Node node = x.node();
    if (!spans_batch_[x.id]) {
      // 1 / tokens may have been rounded to f32.
      return std::abs(share - 1) < 1e-6 ? x : x * share;
    }
    if (node.shape != ir::Shape{}) refuse_batch_work(node);
    if (sums_tokens(graph_, node)) return term(x.in(0), share * tokens_);
    if (node.op == Op::copy || node.op == Op::round) return term(x.in(0), share);
    if (node.op == Op::add || node.op == Op::sub) {
      const Expr first = term(x.in(0), share);
      return apply(node.op, {first, term(x.in(1), share)});
    }
    if (node.op == Op::mul && !learns_[node.in[0]]) return term(x.in(1), share * number(x.in(0)));
    if (node.op == Op::mul && !learns_[node.in[1]]) return term(x.in(0), share * number(x.in(1)));
    if (node.op == Op::div && !learns_[node.in[1]]) return term(x.in(0), share / number(x.in(1)));
    refuse_batch_work(node);
  }

  // A sum over tokens that has no gradient counts the targets, and in training they all count.
  double number(Expr x) const {
    const ir::Node& node = x.node();
    if (sums_tokens(graph_, node)) return tokens_;
    // clang-format off
    switch (node.op) {
      case Op::constant:
      case Op::setting:  return node.is_int ? static_cast<double>(node.a) : node.number;
      case Op::copy:
      case Op::round:
      case Op::to_float: return number(x.in(0));
      case Op::add:      return number(x.in(0)) + number(x.in(1));
      case Op::mul:      return number(x.in(0)) * number(x.in(1));
      case Op::div:      return number(x.in(0)) / number(x.in(1));
      case Op::max:      return std::max(number(x.in(0)), number(x.in(1)));
      default:           refuse_batch_work(node);
    }
    // clang-format on
  }

  ir::Graph& graph_;
  std::vector<bool> learns_, spans_batch_;
  double tokens_;
};

// By the input's number. A table that is also the head cannot bear an embedding's rate.
std::vector<Role> roles_of(const Outline& outline, int64_t vocab) {
  const ir::Graph& graph = outline.graph;
  std::vector<Role> roles(outline.inputs.size(), Role::vector);
  const auto give = [&](Id weight, Role role) {
    // Such as a norm or a scale of the weight.
    while (ir::is_scalar(graph[weight].op)) {
      weight = std::ranges::max(graph[weight].in, {}, [&](Id in) {
        return std::abs(graph[in].shape.rows) * graph[in].shape.cols;
      });
    }
    const ir::Node& node = graph[weight];
    if (node.op == Op::input && node.shape.rows > 1 && roles[node.a] != Role::head) {
      roles[node.a] = role;
    }
  };
  const std::vector<bool> live = graph.live();
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (!live[id]) continue;
    if (node.op == Op::gather) give(node.in[0], Role::embedding);
    if (node.op == Op::matmul) give(node.in[1], Role::matrix);
    if (node.op == Op::head_loss) give(node.in[1], Role::head);

    const bool takes_ids = node.op == Op::index && graph[node.in[0]].op == Op::input &&
                           graph[node.in[0]].a == kTokensInput;
    if ((takes_ids || node.op == Op::head_loss) && node.a < vocab) {
      fail_input("the model has room for {} token ids{}, and model.vocab is {}; size it by that",
                 node.a, node.origin.label.empty() ? "" : " at " + node.origin.label, vocab);
    }
  }
  return roles;
}

}  // namespace

void capture_whole(Outline outline, std::optional<int64_t> seeds, int64_t tokens,
                   CapturedModel& model) {
  TokenLoss token_loss(outline, tokens);
  for (Id& root : outline.graph.roots) root = token_loss.of(root);
  const std::vector<Role> roles = roles_of(outline, model.vocab);
  const PackedWeights packed = pack_weights(outline, Frozen::packed);

  for (const auto& [whole, inputs] : packed.blocks) {
    CapturedModel::Block& block = model.blocks.emplace_back();
    block.rows = whole.rows;
    for (const int64_t number : inputs) {
      const auto [rows, cols] = outline.inputs[number].shape;
      block.parts.push_back({outline.inputs[number].name,
                             whole.rows == 1 ? std::vector{cols} : std::vector{rows, cols},
                             roles[number], normal_init(0.02)});
    }
  }

  ir::Rewriter rewriter(packed.graph);
  model.graph = rewriter.run([&](Id id) {
    ir::Node node = rewriter.translated(id);
    if (node.op == Op::index) return ir::as_index({&rewriter.to, node.in[0]}, node.a);
    if (node.op == Op::input && node.a == kTokensInput) node.b = model.vocab;
    if (node.op == Op::input && node.a == seeds) node.a = kSeedInput;
    return make(rewriter.to, node);
  });
}

}  // namespace stoker
