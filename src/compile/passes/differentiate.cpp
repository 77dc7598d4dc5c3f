#include <algorithm>
#include <cmath>

#include "compile/passes/adjoint.h"
#include "compile/passes/passes.h"
#include "compile/passes/slopes.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker {
namespace {

using ir::Expr;
using ir::Id;
using ir::Op;
using ir::Shape;

bool is_positive_part(const Expr& x) {
  const auto is_zero = [](const ir::Node& node) {
    return node.op == Op::constant && node.number == 0;
  };
  return x.node().op == Op::max && is_zero(x.in(1).node());
}

Expr as_stored(Expr x) { return make(*x.graph, {Op::barrier, {x.id}, x.shape(), -1}); }

// x as something times a constant, which may be 1 and is never 0.
std::pair<Expr, double> without_constant(Expr x) {
  for (size_t side = 0; x.node().op == Op::mul && side < 2; ++side) {
    const ir::Node& factor = x.in(side).node();
    if (factor.op == Op::constant && std::isnormal(static_cast<float>(factor.number))) {
      return {x.in(1 - side), factor.number};
    }
  }
  return {x, 1};
}

// A matmul's epilogue can add the first few columns of a gradient, as a gate gives, only if they
// are stored at this width.
Expr padded_piece(Expr part, int64_t first, int64_t cols) {
  constexpr int64_t kFringeColumns = 32;
  if (first == 0 && part.shape().rows == ir::kTokens && part.cols() < kFringeColumns &&
      cols >= 4 * kFringeColumns) {
    part = pad(part, 0, kFringeColumns);
  }
  return pad(part, first, cols);
}

// The sum of x's pieces of `cols` columns. Many are added in stages, which keeps each body short.
Expr folded(Expr x, int64_t cols) {
  constexpr int64_t kMostTerms = 16;
  const int64_t width = ceil_div(x.cols() / cols, kMostTerms) * cols;
  Expr total = slice(x, 0, width);
  for (int64_t first = width; first < x.cols(); first += width) {
    total = total + pad(slice(x, first, std::min(width, x.cols() - first)), 0, width);
  }
  return width == cols ? total : folded(as_stored(total), cols);
}

class Backward {
 public:
  Backward(ExpandedLosses forward, double scale, bool gives_out_dots, const GradientEnds& ends)
      : ends_(ends),
        graph_(std::move(forward.graph)),
        heads_(std::move(forward.heads)),
        gives_out_dots_(gives_out_dots),
        scale_(setting(graph_, scale)),
        learns_(graph_.size()),
        terms_(graph_.size()),
        pieces_(graph_.size()) {
    for (Id id = 0; id < graph_.size(); ++id) {
      const ir::Node& node = graph_[id];
      learns_[id] = (node.op == Op::parameter && node.b == 0) ||
                    (node.op == Op::input && ends.of_inputs.contains(node.a)) ||
                    (!node.is_int && node.op != Op::detach &&
                     std::ranges::any_of(node.in, [&](Id in) { return learns_[in]; }));
    }
    find_normalised_inputs();
  }

  ir::Graph run() {
    const Id last = std::ranges::max(graph_.roots);
    if (ends_.of_roots.empty()) add(at(graph_.roots.front()), {scale_});
    graph_.origin = {Phase::backward};
    for (const auto& [root, number] : ends_.of_roots) {
      const Expr y = at(graph_.roots[root]);
      // The barrier keeps all that follows from it behind the forward pass.
      add(y, {as_stored(make(graph_, {Op::input, {}, y.shape(), number}))});
    }
    for (Id id = last; id >= 0; --id) {
      if (terms_[id].empty() && pieces_[id].empty()) continue;
      const ir::Origin& origin = graph_[id].origin;
      graph_.origin = {Phase::backward, origin.layer,
                       origin.label.empty() ? "" : origin.label + "_backward"};
      join_pieces(at(id));
      propagate(at(id), collapse(terms_[id], graph_[id].shape,
                                 [&](Expr value) { return epoch(value.id); }));
    }
    return std::move(graph_);
  }

 private:
  Expr at(Id id) { return {&graph_, id}; }

  // The latest heavy op that a node depends on.
  Id epoch(Id id) {
    for (auto next = static_cast<Id>(epochs_.size()); next <= id; ++next) {
      Id latest = ir::is_heavy(graph_[next].op) ? next : -1;
      for (const Id operand : graph_[next].in) latest = std::max(latest, epochs_[operand]);
      epochs_.push_back(latest);
    }
    return epochs_[id];
  }

  // Where c * x * rsqrt(...) is kept anyway, x need not be: it is that over the scales. The
  // constant c may be left out.
  void find_normalised_inputs() {
    const std::vector<std::vector<Id>> users = graph_.users();
    const auto keeps_operands = [&](Id id) {
      return graph_[id].op == Op::attention || (graph_[id].op == Op::matmul && !graph_[id].in_fp8);
    };
    const auto layer_of = [&](Id id) { return graph_[id].origin.layer; };
    for (Id id = 0; id < graph_.size(); ++id) {
      const auto [n, times] = without_constant(at(id));
      if (n.node().op != Op::mul || n.in(1).node().op != Op::rsqrt || n.in(1).cols() >= n.cols() ||
          n.in(0).shape() != n.shape() || users[id].empty()) {
        continue;
      }
      // Each layer that reads it would otherwise normalise a stored x again.
      const bool serves_layers = ir::is_scalar(n.in(0).node().op) && layer_of(id) < 0 &&
                                 layer_of(users[id].front()) != layer_of(users[id].back());
      if (serves_layers || std::ranges::any_of(users[id], keeps_operands)) {
        normalised_[n.in(0).id] = {at(id), n.in(1), times};
      }
    }
  }

  std::vector<Expr> cheapest_to_save(const std::vector<Expr>& factors) {
    std::vector<Expr> chosen;
    for (const Expr& factor : factors) {
      const auto found = normalised_.find(factor.id);
      if (found == normalised_.end()) {
        chosen.push_back(factor);
        continue;
      }
      const auto& [kept, scale, times] = found->second;
      chosen.insert(chosen.end(), {kept, 1 / scale});
      if (times != 1) chosen.push_back(constant(graph_, 1 / times));
    }
    return chosen;
  }

  static Expr whole(const Term& term, Shape shape) { return broadcast(term.value(shape), shape); }

  void add(Expr to, const Term& term) {
    if (!learns_[to.id]) return;
    if (to.node().op != Op::parameter) return terms_[to.id].push_back(term);
    accumulate(to.node().a, whole(term, to.shape()));
  }

  // Adds the gradient of `from`, a node that `to` was broadcast to.
  void add_summed(Expr to, const Term& term, Shape from) {
    if (to.shape() == from) return add(to, term);
    if (to.shape().rows != from.rows) {
      const Expr all = whole(term, from);
      const Shape summed{1, to.cols() == 1 ? 1 : from.cols};
      return add(to, {sum(make(graph_, {Op::total, {all.id}, summed}), summed.cols / to.cols())});
    }
    Term inside{term.seed}, outside;
    for (const Expr& factor : term.factors) {
      (factor.shape().broadcasts_to(to.shape()) ? outside : inside).factors.push_back(factor);
    }
    outside.seed = sum(whole(inside, from), from.cols / to.cols());
    add(to, outside);
  }

  void accumulate(int64_t offset, Expr gradient) {
    if (gradient.node().op == Op::total && gradient.cols() > 1) {
      const Expr summed = gradient.in(0);
      if (summed.node().op == Op::concat) {
        for (const Id part : std::vector(summed.node().in)) {
          accumulate(offset, total(at(part)));
          offset += graph_[part].shape.cols;
        }
        return;
      }
      // A softmax ignores what is added to every key, and its weights add up to one.
      if (summed.node().op == Op::result && summed.in(0).node().op == Op::attention_backward) {
        const Expr d_out = d_outs_.at(summed.in(0).id);
        if (summed.node().a == 2) return;
        if (summed.node().a == 3 && d_out.shape() == summed.shape()) gradient = total(d_out);
      }
    }
    graph_.roots.push_back(
        graph_.add({Op::accumulate, {gradient.id}, gradient.shape(), offset, graph_.serial()}));
  }

  // Slices that cover their node give its gradient side by side. Any others are padded.
  void join_pieces(Expr y) {
    auto& pieces = pieces_[y.id];
    std::ranges::stable_sort(pieces, {}, &Piece::first);
    std::vector<Expr> parts;
    int64_t next = 0;
    for (const auto& [first, part] : pieces) {
      next = first == next ? next + part.cols() : -1;
      parts.push_back(part);
    }
    if (next == y.cols()) return add(y, {concat(parts)});
    for (const auto& [first, part] : pieces) add(y, {padded_piece(part, first, y.cols())});
  }

  void propagate(Expr y, const Term& d_y) {
    const ir::Node node = graph_[y.id];  // a copy, since adding nodes moves them
    if (ir::is_scalar(node.op)) return through_scalar(y, d_y);
    if (node.op == Op::input) {
      const Id d = whole(d_y, node.shape).id;
      return graph_.roots.push_back(
          graph_.add({Op::output, {d}, node.shape, ends_.of_inputs.at(node.a)}));
    }
    const Expr x = y.in(0);
    if (node.op == Op::row_sum || node.op == Op::total) return add(x, d_y);

    const Expr d = whole(d_y, y.shape());
    switch (node.op) {
      case Op::row_max: {
        // Storing x may round it, and then nothing would equal y. So it is searched as stored.
        const int64_t group = x.cols() / y.cols();
        const Expr stored = as_stored(x);
        const Expr is_largest = equal(stored, largest(stored, group));
        return add(x, {d, {is_largest, 1 / sum(is_largest, group)}});
      }
      case Op::tile:
        return add(x, {folded(d, x.cols())});
      case Op::roll:
        return add(x, {roll(d, node.a, -node.b)});
      case Op::slice:
        if (x.node().op == Op::parameter) return add(x, {pad(d, node.a, x.cols())});
        return pieces_[x.id].push_back({node.a, d});
      case Op::pad:
        return add(x, {slice(d, node.a, x.cols())});
      case Op::concat: {
        int64_t first = 0;
        for (const Id part : node.in) {
          add(at(part), {slice(d, first, graph_[part].shape.cols)});
          first += graph_[part].shape.cols;
        }
        return;
      }
      case Op::shift:
        return add(x, {shift(d, -node.a)});
      case Op::scan_sum:
        return add(x, {make(graph_, {Op::scan_sum, {d.id}, d.shape(), 1 - node.a})});
      case Op::scan_max:
        return;
      case Op::gather:
        return add(x, {make(graph_, {Op::scatter, {d.id, node.in[1]}, x.shape()})});
      case Op::matmul:
        return through_matmul(y, d, {});
      case Op::attention:
        return through_attention(y, d);
      case Op::cross_entropy:
      case Op::odds_loss:
        return through_head(heads_.at(y.id), d_y.value(y.shape()));
      default:
        fail_run("{} has no gradient", name_of(node.op));
    }
  }

  void through_scalar(Expr y, const Term& d_y) {
    // The root of a rectified square gives its slope, so nothing but the result need be kept.
    if (y.node().op == Op::square && is_positive_part(y.in(0))) {
      return add_summed(y.in(0).in(0), d_y.times({constant(graph_, 2), sqrt(y)}), y.shape());
    }
    for (size_t operand = 0; operand < y.node().in.size(); ++operand) {
      if (!learns_[y.in(operand).id]) continue;
      if (const auto slope = slope_of(y, operand)) {
        add_summed(y.in(operand), d_y.times(cheapest_to_save(*slope)), y.shape());
      }
    }
  }

  // The gradient is `d` times `row_scales`, if present. Those commute with both matmuls.
  void through_matmul(Expr y, Expr d, Expr row_scales, bool has_tiny_terms = false) {
    const ir::Node forward = graph_[y.id];
    const Expr x = y.in(0), weight = y.in(1);
    const auto product = [&](MatmulLayout layout, Expr other, Shape shape, const char* label) {
      graph_.origin.label = forward.origin.label + label;
      return make(graph_, {.op = Op::matmul,
                           .in = {d.id, other.id},
                           .shape = shape,
                           .a = static_cast<int64_t>(layout),
                           .name = forward.name,
                           .in_fp8 = forward.in_fp8,
                           .has_tiny_terms = has_tiny_terms && layout == MatmulLayout::nn});
    };
    graph_.origin.label = "scale_rows";
    if (learns_[weight.id]) {
      const Expr scaled = row_scales ? x * row_scales : x;
      add(weight, {product(MatmulLayout::tn, scaled, weight.shape(), ".d_weight")});
    }
    if (!learns_[x.id]) return;
    Term d_x{product(MatmulLayout::nn, weight, x.shape(), ".d_input")};
    add(x, row_scales ? d_x.times({row_scales}) : d_x);
  }

  // The loss kernel has applied the scale already.
  void through_head(const HeadParts& head, Expr d_loss) {
    Expr scales = head.row_scales ? at(*head.row_scales) : Expr{};
    if (d_loss.id != scale_.id) scales = scales ? scales * (d_loss / scale_) : d_loss / scale_;
    through_matmul(at(head.logits), at(head.gradient), scales, true);
  }

  void through_attention(Expr y, Expr d) {
    ir::Node backward = y.node();
    const Shape by_head{ir::kTokens, y.cols() / backward.a};
    backward.op = Op::attention_backward;
    backward.in.insert(backward.in.end(),
                       {y.id, graph_.add({Op::result, {y.id}, by_head, 1}), d.id});
    if (gives_out_dots_) {
      const ir::Label label(graph_, "head_dots");
      const Expr dots = sum(rounded(d) * y, backward.a);
      backward.in.push_back(graph_.add({Op::transposed, {dots.id}, by_head}));
    }
    const Id all = graph_.add(backward);
    d_outs_[all] = d;
    for (int64_t operand = 0; operand < 3; ++operand) {
      const Expr x = y.in(operand);
      add(x, {make(graph_, {Op::result, {all}, x.shape(), operand + 1})});
    }
  }

  using Piece = std::pair<int64_t, Expr>;  // a slice's first column, and its gradient
  struct Normalised {
    Expr kept, scale;
    double times = 1;
  };

  const GradientEnds& ends_;
  ir::Graph graph_;
  std::map<Id, HeadParts> heads_;
  bool gives_out_dots_;
  Expr scale_;
  std::vector<bool> learns_;
  std::vector<std::vector<Term>> terms_;
  std::vector<std::vector<Piece>> pieces_;
  std::vector<Id> epochs_;
  std::map<Id, Normalised> normalised_;
  std::map<Id, Expr> d_outs_;
};

}  // namespace

ir::Graph differentiate(ExpandedLosses forward, double scale, bool gives_out_dots,
                        const GradientEnds& ends) {
  return Backward(std::move(forward), scale, gives_out_dots, ends).run();
}

}  // namespace stoker
