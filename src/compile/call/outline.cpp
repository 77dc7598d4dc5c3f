#include "compile/call/outline.h"

#include <algorithm>
#include <map>

#include "compile/passes/narrow_matmuls.h"
#include "core/arithmetic.h"
#include "ir/rewriter.h"
#include "model/parameters.h"

namespace stoker {
namespace {

using ir::Expr;
using ir::Id;
using ir::Op;

constexpr int64_t kAlignedRows = 8;
constexpr int64_t kMergedRows = 16;  // a part's own matmul starts at a multiple of this
constexpr int64_t kVocabRows = 128;

class Packer {
 public:
  Packer(const Outline& outline, Frozen frozen) : outline_(outline), rewriter_(outline.graph) {
    find_weights(frozen);
    lay_out();
  }

  PackedWeights run() {
    ir::Graph graph = rewriter_.run([&](Id id) {
      const ir::Node& node = outline_.graph[id];
      if (const Weight* weight = weight_at(id)) return parameter(node, weight->offset, node.shape);
      if (node.op == Op::matmul) return matmul(id);
      return node.op == Op::head_loss ? head_loss(id) : rewriter_.copy(id);
    });
    return {std::move(graph), std::move(blocks_)};
  }

 private:
  struct Weight {
    std::vector<Id> multiplies;  // the other operand of each of its matmuls
    bool is_head = false;
    size_t block = 0;
    int64_t offset = 0;
  };

  Weight* weight_at(Id id) {
    const ir::Node& node = outline_.graph[id];
    const auto found = node.op == Op::input ? weights_.find(node.a) : weights_.end();
    return found == weights_.end() ? nullptr : &found->second;
  }

  void find_weights(Frozen frozen) {
    const ir::Graph& graph = outline_.graph;
    const std::vector<bool> live = graph.live();
    for (Id id = 0; id < graph.size(); ++id) {
      const ir::Node& node = graph[id];
      if (!live[id]) continue;
      if (node.op == Op::input && !node.is_int && node.shape.rows != ir::kTokens &&
          (node.shape.rows == 1 || frozen == Frozen::packed ||
           outline_.inputs[node.a].needs_gradient)) {
        weights_[node.a];
      }
      if ((node.op != Op::matmul && node.op != Op::head_loss) ||
          graph[node.in[1]].op != Op::input) {
        continue;
      }
      Weight& weight = weights_[graph[node.in[1]].a];
      if (node.op == Op::matmul) weight.multiplies.push_back(node.in[0]);
      weight.is_head |= node.op == Op::head_loss;
    }
  }

  static bool needs_rows(ir::Shape weight) {
    return weight.rows % kAlignedRows != 0 && !is_narrow_weight(weight);
  }

  void lay_out() {
    std::map<std::pair<std::vector<Id>, bool>, size_t> merged;
    for (auto& [number, weight] : weights_) {
      const Outline::Input& input = outline_.inputs[number];
      weight.block = blocks_.size();
      if (!weight.multiplies.empty() && !weight.is_head && input.shape.rows % kMergedRows == 0) {
        weight.block = merged.try_emplace({weight.multiplies, input.needs_gradient}, weight.block)
                           .first->second;
      }
      if (weight.block == blocks_.size()) blocks_.emplace_back();
      blocks_[weight.block].inputs.push_back(number);
    }

    int64_t offset = 0;
    for (WeightBlock& block : blocks_) {
      const Weight& first = weights_[block.inputs.front()];
      ir::Shape shape{0, outline_.inputs[block.inputs.front()].shape.cols};
      for (const int64_t number : block.inputs) {
        weights_[number].offset = offset + shape.rows * shape.cols;
        shape.rows += outline_.inputs[number].shape.rows;
      }
      if (first.is_head || (!first.multiplies.empty() && needs_rows(shape))) {
        const bool is_vocab = first.is_head || shape.rows > kVocabRows * kAlignedRows;
        shape.rows = round_up(shape.rows, is_vocab ? kVocabRows : kMergedRows);
      }
      block.whole = in_region(Region::master, DType::f32, offset, shape.rows, shape.cols);
      offset += round_up(block.whole.size(), Parameters::kAlignment);
    }
  }

  Expr parameter(const ir::Node& input, int64_t offset, ir::Shape shape) {
    const bool is_frozen = !outline_.inputs[input.a].needs_gradient;
    return make(rewriter_.to, {.op = Op::parameter,
                               .shape = shape,
                               .a = offset,
                               .b = is_frozen ? 1 : 0,
                               .name = input.name});
  }

  Expr whole_block_of(Id id) {
    const Value whole = blocks_[weight_at(id)->block].whole;
    return parameter(outline_.graph[id], whole.offset, {whole.rows, whole.cols});
  }

  Expr matmul(Id id) {
    const ir::Node& node = outline_.graph[id];
    const Weight* weight = weight_at(node.in[1]);
    if (weight == nullptr || (blocks_[weight->block].inputs.size() == 1 &&
                              !needs_rows(outline_.graph[node.in[1]].shape))) {
      return rewriter_.copy(id);
    }
    const Expr all = whole_block_of(node.in[1]);
    const int64_t first = (weight->offset - all.node().a) / all.cols();
    return slice(ir::matmul(rewriter_[node.in[0]], all, node.name), first, node.shape.cols);
  }

  Expr head_loss(Id id) {
    const ir::Node& old = outline_.graph[id];
    ir::Node node = rewriter_.translated(id);
    if (weight_at(old.in[1]) != nullptr) node.in[1] = whole_block_of(old.in[1]).id;
    const Expr targets = rewriter_[old.in[2]];
    if (targets.node().op == Op::input) node.in[2] = as_targets(targets, old.a).id;
    return make(rewriter_.to, node);
  }

  const Outline& outline_;
  ir::Rewriter rewriter_;
  std::map<int64_t, Weight> weights_;  // by the input's number
  std::vector<WeightBlock> blocks_;
};

}  // namespace

std::vector<bool> Outline::learns() const {
  std::vector<bool> learns(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    learns[id] = node.op == Op::input
                     ? inputs[node.a].needs_gradient
                     : !node.is_int && node.op != Op::detach && node.op != Op::less &&
                           node.op != Op::equal &&
                           std::ranges::any_of(node.in, [&](Id in) { return learns[in]; });
  }
  return learns;
}

PackedWeights pack_weights(const Outline& outline, Frozen frozen) {
  return Packer(outline, frozen).run();
}

}  // namespace stoker
