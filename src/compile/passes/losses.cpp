#include <limits>
#include <numbers>

#include "compile/passes/passes.h"
#include "ir/rewriter.h"

namespace stoker {
namespace {

using ir::Expr;
using ir::Op;

struct Head {
  ir::Graph& graph;
  const ir::Node& node;
  Expr x, weight, targets, logits;

  int64_t vocab() const { return node.a; }
  double cap() const { return node.number; }

  Expr result(Expr loss, int64_t number, ir::Shape shape) const {
    return make(graph, {Op::result, {loss.id}, shape, number});
  }

  Expr cross_entropy(HeadParts& parts) const {
    graph.origin.label.clear();
    const Expr loss =
        make(graph, {Op::cross_entropy, {logits.id, targets.id}, node.shape, vocab(), 0, cap()});
    parts.gradient = result(loss, 1, logits.shape()).id;
    return loss;
  }

  // No kernel passes over the logits. The target's score stands in for the row's maximum, which no
  // tile of the matmul knows, and dividing by the row's sum commutes with both gradients' matmuls.
  Expr odds_loss(HeadParts& parts) const {
    using std::numbers::log2e;
    const Expr inverse_cap = setting(graph, cap() > 0 ? 1 / cap() : 0);
    const auto squashed = [&](Expr logit) { return cap() > 0 ? tanh(logit * inverse_cap) : logit; };
    const double unit = cap() > 0 ? cap() : 1;

    graph.origin.label = "target_scores";
    const Expr scores = squashed(sum(x * gather(weight, targets))) * setting(graph, unit);

    graph.origin.label = "softmax_odds";
    std::vector<float> limits(logits.cols(), -std::numeric_limits<float>::infinity());
    std::fill_n(limits.begin(), vocab(), kLargestLogOdds * log2e);
    const Expr limit = vocab() < logits.cols() ? table(graph, limits) : constant(graph, limits[0]);
    const Expr t = squashed(logits);
    const Expr odds =
        exp2(minimum(t * setting(graph, unit * log2e) - (scores + kOddsShift) * log2e, limit));
    const Expr pieces = sum(odds, kOddsPerSum);
    const Expr sums = make(graph, {Op::transposed, {pieces.id}, pieces.shape()});
    const Expr sloped = cap() > 0 ? odds * (1 - square(t)) : odds;

    graph.origin.label.clear();
    const Expr loss =
        make(graph,
             {Op::odds_loss, {sloped.id, sums.id, scores.id, targets.id}, node.shape, 0, 0, cap()});
    parts.gradient = result(loss, 1, logits.shape()).id;
    parts.row_scales = result(loss, 2, node.shape).id;
    return loss;
  }
};

}  // namespace

ExpandedLosses expand_losses(const ir::Graph& graph, bool through_odds) {
  std::map<ir::Id, HeadParts> heads;
  ir::Rewriter rewriter(graph);
  ir::Graph expanded = rewriter.run([&](ir::Id id) {
    const ir::Node& node = graph[id];
    if (node.op != Op::head_loss) return rewriter.copy(id);
    Head head{rewriter.to, node, rewriter[node.in[0]], rewriter[node.in[1]], rewriter[node.in[2]]};
    // The loss kernel overwrites these logits, so no other node may share them.
    head.logits = make(rewriter.to, {.op = Op::matmul,
                                     .in = {head.x.id, head.weight.id},
                                     .shape = {ir::kTokens, head.weight.shape().rows},
                                     .number = static_cast<double>(heads.size() + 1),
                                     .name = "head" + std::string(heads.size(), '\''),
                                     .in_fp8 = node.in_fp8});
    rewriter.to.origin.remark.clear();
    HeadParts parts{head.logits.id};
    // e5m2 lacks the range for odds that are not yet divided.
    const bool takes_odds = through_odds && !node.in_fp8 && head.logits.cols() % kOddsPerSum == 0;
    const Expr loss = takes_odds ? head.odds_loss(parts) : head.cross_entropy(parts);
    heads[loss.id] = parts;
    return loss;
  });
  return {std::move(expanded), std::move(heads)};
}

}  // namespace stoker
