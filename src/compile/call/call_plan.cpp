#include "compile/call/call_plan.h"

#include <algorithm>

#include "compile/call/relocation.h"
#include "compile/compiler.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker {
namespace {

using ir::Expr;
using ir::Id;
using ir::Op;

std::vector<size_t> inputs_with_gradients(const Outline& outline,
                                          const std::vector<size_t>& seeded) {
  const ir::Graph& graph = outline.graph;
  const std::vector<bool> learns = outline.learns();
  std::vector<bool> reached(graph.size());
  for (const size_t root : seeded) reached[graph.roots[root]] = true;
  std::vector<size_t> inputs;
  for (Id id = graph.size() - 1; id >= 0; --id) {
    if (!reached[id] || !learns[id]) continue;
    if (graph[id].op == Op::input) inputs.push_back(graph[id].a);
    for (const Id operand : graph[id].in) reached[operand] = true;
  }
  std::ranges::sort(inputs);
  return inputs;
}

// One number, as `factor` times the sum of `terms`.
struct Factored {
  Expr terms;
  Expr factor;  // no gradient flows through it
};

Factored factored(Outline& outline, Id root) {
  const std::vector<bool> learns = outline.learns();
  Factored result{{&outline.graph, root}, constant(outline.graph, 1)};
  auto& [terms, factor] = result;
  while (terms.shape() == ir::Shape{}) {
    const Op op = terms.node().op;
    if ((op == Op::mul || op == Op::div) && !learns[terms.in(1).id]) {
      factor = apply(op, {factor, terms.in(1)});
      terms = terms.in(0);
    } else if (op == Op::mul && !learns[terms.in(0).id]) {
      factor = factor * terms.in(0);
      terms = terms.in(1);
    } else if (op == Op::total || op == Op::round || op == Op::copy) {
      terms = terms.in(0);
    } else {
      break;
    }
  }
  return result;
}

class Planner {
 public:
  Planner(Outline outline, const CallRequest& request, const Target& target)
      : outline_(std::move(outline)),
        request_(request),
        target_(target),
        frame_{.tokens = request.tokens, .length = request.length, .loss_scale = 1} {
    for (size_t input = 0; input < outline_.inputs.size(); ++input) {
      bind(Owned::input, input, outline_.inputs[input].shape, outline_.inputs[input].dtype);
    }
    for (size_t root = 0; root < request.output_types.size(); ++root) {
      outputs_.push_back(bind(Owned::output, root, shape_of(root), request.output_types[root]));
    }
  }

  CallPlan run() {
    CallPlan plan{.tokens = request_.tokens,
                  .with_gradients = inputs_with_gradients(outline_, request_.seeded)};
    const bool is_one_number =
        request_.seeded.size() == 1 && shape_of(request_.seeded.front()) == ir::Shape{};
    GradientEnds ends;
    if (is_one_number) {
      defer_cotangent(request_.seeded.front());
    } else {
      for (const size_t root : request_.seeded) ends.of_roots[root] = bind_cotangent(root);
    }
    for (const size_t number : plan.with_gradients) {
      const Outline::Input& input = outline_.inputs[number];
      if (input.shape.rows != ir::kTokens) continue;
      ends.of_inputs[static_cast<int64_t>(number)] =
          bind(Owned::gradient, number, input.shape, input.dtype);
    }

    PackedWeights packed = pack_weights(outline_, Frozen::in_place);
    ir::Graph graph =
        request_.seeded.empty()
            ? expand_losses(fitted_to_kernels(packed.graph, frame_, target_), false).graph
            : training_graph(packed.graph, frame_, {.fp8 = request_.fp8}, target_, ends);
    if (is_one_number) graph.roots.erase(graph.roots.begin());
    bind_results(graph);

    Graph schedule(target_.compute_type());
    compile_into(schedule, graph, frame_, target_);
    // Logits whose gradient waits for each token's cotangent must all be kept.
    if (ends.of_roots.empty()) chunk_losses(schedule, target_);

    plan.fp8_sites = frame_.fp8_sites;
    plan.tables = graph.tables;
    layout_.blocks = std::move(packed.blocks);
    relocate(std::move(schedule), layout_, target_, plan);
    return plan;
  }

 private:
  ir::Shape shape_of(size_t root) const { return outline_.graph[outline_.graph.roots[root]].shape; }

  int64_t bind(Owned kind, size_t number, ir::Shape shape, DType dtype) {
    const bool by_token = shape.rows == ir::kTokens;
    const Value value =
        in_region(by_token ? Region::io : Region::cache, dtype, bound_bytes_ / size_of(dtype),
                  by_token ? request_.tokens : shape.rows, shape.cols);
    bound_bytes_ += round_up(value.bytes(), kPlaceAlignment);
    frame_.bound.push_back(value);
    layout_.bound.push_back({value, kind, number});
    return std::ssize(frame_.bound) - 1;
  }

  int64_t bind_cotangent(size_t root) {
    return bind(Owned::cotangent, root, shape_of(root), request_.output_types[root]);
  }

  // Gradients are linear in a cotangent that is one number, so it can multiply them at the end. The
  // schedule is then a preset's, in which the head's gradients are made beside its loss.
  void defer_cotangent(size_t root) {
    layout_.cotangent = frame_.bound[bind_cotangent(root)];
    const auto [terms, factor] = factored(outline_, outline_.graph.roots[root]);
    if (terms.shape().rows == ir::kTokens) frame_.loss_scale /= static_cast<float>(request_.tokens);
    std::vector<Id>& roots = outline_.graph.roots;
    roots.insert(roots.begin(), terms.id);
    roots.push_back((factor * setting(outline_.graph, 1.0 / frame_.loss_scale)).id);
    outputs_.push_back(bind(Owned::saved, 0, {}, DType::f32));
    layout_.factor = frame_.bound.back();
  }

  void bind_results(ir::Graph& graph) const {
    for (size_t root = 0; root < outputs_.size(); ++root) {
      Id id = graph.roots[root];
      const ir::Node result = graph[id];
      graph.origin = result.origin;
      // A loss kernel would write the caller's tensor itself, and the backward pass may read a
      // loss.
      if (result.op == Op::cross_entropy || result.op == Op::odds_loss) {
        id = graph.add({Op::copy, {id}, result.shape});
      }
      graph.roots[root] = graph.add({Op::output, {id}, result.shape, outputs_[root]});
    }
  }

  Outline outline_;
  const CallRequest& request_;
  const Target& target_;
  Frame frame_;
  CallLayout layout_;
  int64_t bound_bytes_ = 0;
  std::vector<int64_t> outputs_;  // by root: its number in the frame
};

}  // namespace

CallPlan plan_call(const Outline& outline, const CallRequest& request, const Target& target) {
  if (request.length < 1 || request.tokens < 1 || request.tokens % request.length != 0) {
    fail_input("{} tokens are not a whole number of sequences of {}", request.tokens,
               request.length);
  }
  return Planner(outline, request, target).run();
}

}  // namespace stoker
