#include <fmt/format.h>

#include <algorithm>

#include "compile/passes/passes.h"
#include "ir/rewriter.h"

namespace stoker {
namespace {

using ir::Expr;
using ir::Id;
using ir::Op;

constexpr int64_t kFp8Multiple = 16;

// Up to this width a matmul is bound by memory, and a kernel that only casts a slice costs more
// than FP8 saves.
constexpr int64_t kWidestUnprofitableCast = 512;

bool is_fp8_matmul(const ir::Node& node) { return node.op == Op::matmul && node.in_fp8; }

class Caster {
 public:
  Caster(const ir::Graph& graph, bool saves_slopes, std::vector<Fp8Site>& sites)
      : graph_(graph),
        rewriter_(graph),
        users_(graph.users()),
        saves_slopes_(saves_slopes),
        sites_(&sites),
        is_slope_(graph.size()),
        ends_in_fp8_(graph.size()) {
    for (Id id = 0; id < graph.size(); ++id) is_slope_[id] = follows_fp8_product(graph[id]);
    for (Id id = graph.size() - 1; id >= 0; --id) ends_in_fp8_[id] = feeds_only_fp8(id);
  }

  ir::Graph run() {
    return rewriter_.run([&](Id id) {
      const ir::Node& old = graph_[id];
      ir::Node node = rewriter_.translated(id);
      if (is_fp8_matmul(old)) cast_operands(old, node);
      if (old.op == Op::mul && old.origin.phase == Phase::backward && ends_in_fp8_[id] &&
          !is_slope_[id] && is_slope_[old.in[1]]) {
        node.in[1] = saved_slope(old.in[1]).id;
      }
      if (old.op == Op::slice && is_scaled_for_fp8(old.in[0])) {
        const Expr whole = rewriter_[old.in[0]];
        return slice(whole.in(0), old.a, old.shape.cols) * whole.in(1);
      }
      return make(rewriter_.to, node);
    });
  }

 private:
  // Whether it is a function of each element of a forward FP8 product, and of nothing else as big.
  bool follows_fp8_product(const ir::Node& node) const {
    if (node.op == Op::matmul) return node.in_fp8 && node.origin.phase != Phase::backward;
    if (!ir::is_scalar(node.op) && node.op != Op::slice) return false;
    const auto follows = [&](Id in) { return static_cast<bool>(is_slope_[in]); };
    return std::ranges::any_of(node.in, follows) && std::ranges::all_of(node.in, [&](Id in) {
             return follows(in) || graph_[in].shape.rows == 1;
           });
  }

  // Whether it is rounded to FP8 soon anyway, and otherwise at most summed over the tokens.
  bool feeds_only_fp8(Id id) const {
    bool any = false;
    for (const Id user : users_[id]) {
      const ir::Node& node = graph_[user];
      if (node.op == Op::total) continue;
      const bool passes_on = node.op == Op::mul || node.op == Op::concat;
      if (!is_fp8_matmul(node) && !(passes_on && ends_in_fp8_[user])) return false;
      any = true;
    }
    return any;
  }

  // A slice of such a value is taken before the scale, so that the whole is stored only in FP8.
  bool is_scaled_for_fp8(Id id) const {
    const ir::Node& node = graph_[id];
    return node.op == Op::mul && graph_[node.in[1]].shape.cols == 1 &&
           graph_[node.in[0]].shape == node.shape &&
           std::ranges::any_of(users_[id], [&](Id user) { return is_fp8_matmul(graph_[user]); });
  }

  void cast_operands(const ir::Node& old, ir::Node& node) {
    const auto layout = static_cast<MatmulLayout>(old.a);
    const bool is_forward = layout == MatmulLayout::nt;
    const bool is_scaled = graph_[old.in[1]].origin.phase == Phase::backward;
    const char* second = layout != MatmulLayout::tn ? ".weight" : is_scaled ? ".scaled" : ".input";
    node.in = {cast(rewriter_[old.in[0]], old.name + (is_forward ? ".input" : ".gradient"),
                    is_forward ? DType::e4m3 : DType::e5m2)
                   .id,
               cast(rewriter_[old.in[1]], old.name + second, DType::e4m3).id};
  }

  // Its rounding is finer than that of the gradient which it multiplies.
  Expr saved_slope(Id slope) {
    const Expr value = rewriter_[slope];
    if (value.node().op == Op::sqrt && casts_.contains({value.in(0).id, DType::e4m3})) {
      return sqrt(casts_[{value.in(0).id, DType::e4m3}]);
    }
    if (!saves_slopes_) return value;
    const ir::Origin& origin = rewriter_.to.origin;
    const std::string name = fmt::format("layers.{}.slope", origin.layer);
    return cast(value, fmt::format("{}{}", name, slopes_[name]++), DType::e4m3);
  }

  Expr cast(Expr x, const std::string& name, DType dtype) {
    Expr& known = casts_[{x.id, dtype}];
    if (known) return known;
    const auto site = std::ranges::find(*sites_, name, &Fp8Site::name) - sites_->begin();
    if (site == std::ssize(*sites_)) sites_->push_back({name, dtype});

    ir::Graph& to = rewriter_.to;
    const auto quantized = [&](Id id) { return to.add({Op::quantize, {id}, to[id].shape, site}); };
    // Parts that are computed apart are cast where they are computed.
    ir::Node whole = x.node();
    const auto is_computed = [&](Id part) {
      return ir::is_scalar(to[part].op) || to[part].op == Op::result;
    };
    const auto is_aligned = [&](Id part) { return to[part].shape.cols % kFp8Multiple == 0; };
    if (whole.op != Op::concat || std::ranges::none_of(whole.in, is_computed) ||
        !std::ranges::all_of(whole.in, is_aligned)) {
      return known = {&to, quantized(x.id)};
    }
    std::ranges::transform(whole.in, whole.in.begin(), quantized);
    return known = make(to, whole);
  }

  const ir::Graph& graph_;
  ir::Rewriter rewriter_;
  std::vector<std::vector<Id>> users_;
  bool saves_slopes_;
  std::vector<Fp8Site>* sites_;
  std::vector<bool> is_slope_, ends_in_fp8_;
  std::map<std::pair<Id, DType>, Expr> casts_;
  std::map<std::string, int64_t> slopes_;
};

}  // namespace

ir::Graph choose_fp8(const ir::Graph& graph, int64_t tokens, bool include_head) {
  ir::Rewriter rewriter(graph);
  return rewriter.run([&](Id id) {
    ir::Node node = rewriter.translated(id);
    if (node.op != Op::matmul && (node.op != Op::head_loss || !include_head)) {
      return rewriter.copy(id);
    }
    const Op source = rewriter.to[node.in[0]].op;
    const auto [outputs, inputs] = rewriter.to[node.in[1]].shape;
    std::string& remark = rewriter.to.origin.remark;
    if (tokens % kFp8Multiple != 0 || outputs % kFp8Multiple != 0 || inputs % kFp8Multiple != 0) {
      remark = "not in FP8: its sizes are not multiples of 16";
    } else if (source == Op::slice && inputs <= kWidestUnprofitableCast) {
      remark = "not in FP8: at this width the cast would cost more than it saves";
    }
    node.in_fp8 = remark.empty();
    return make(rewriter.to, node);
  });
}

ir::Graph cast_to_fp8(const ir::Graph& graph, bool saves_slopes, std::vector<Fp8Site>& sites) {
  return Caster(graph, saves_slopes, sites).run();
}

}  // namespace stoker
