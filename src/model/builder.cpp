#include "model/builder.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/error.h"
#include "ir/rewriter.h"
#include "model/decoder.h"
#include "model/frontier.h"
#include "model/nanochat.h"

namespace stoker {
namespace {

Expr input(ir::Graph& graph, ModelInput number, const char* name, int64_t limit = 0) {
  return make(graph, {.op = ir::Op::input,
                      .shape = {ir::kTokens, 1},
                      .a = number,
                      .b = limit,
                      .is_int = true,
                      .name = name});
}

}  // namespace

TracedModel trace(const ModelConfig& config) {
  if (config.definition != nullptr) return config.definition(config);
  switch (config.family) {
    case Family::nanochat:
      return define<Nanochat>(config);
    case Family::frontier:
      return define<Frontier>(config);
    case Family::decoder:
      break;
  }
  return define<Decoder>(config);
}

ModelBuilder::ModelBuilder(const ModelConfig& model)
    : config(model),
      tokens(input(graph, kTokensInput, "tokens", model.vocab)),
      targets(input(graph, kTargetsInput, "targets")) {}

TracedModel ModelBuilder::finish() {
  const Expr result = loss();
  if (!result || result.shape() != ir::Shape{ir::kTokens, 1} || result.node().is_int) {
    fail_input("the model's loss must be one float for each token, such as head_loss gives");
  }
  graph.roots = {result.id};
  if (parameters_.tables().empty()) return {std::move(graph), std::move(parameters_)};

  const std::map<int64_t, int64_t> moved = parameters_.put_tables_last();
  ir::Rewriter rewriter(graph);
  ir::Graph in_place = rewriter.run([&](ir::Id id) {
    ir::Node node = rewriter.translated(id);
    if (node.op == ir::Op::parameter) {  // it may be a slice of one
      const auto [from, to] = *std::prev(moved.upper_bound(node.a));
      node.a += to - from;
    }
    return make(rewriter.to, node);
  });
  return {std::move(in_place), std::move(parameters_)};
}

std::string ModelBuilder::full_name(const std::string& name) const {
  return layer() < 0 ? name : fmt::format("layers.{}.{}", layer(), name);
}

Expr ModelBuilder::declare(const std::string& name, std::vector<Parameter> parts, ir::Shape shape) {
  if (const auto found = declared_.find(name); found != declared_.end()) {
    if (found->second.shape() == shape) return found->second;
    fail_input("the model declares {} as {} and as {}; give one of them another name", name,
               to_string(found->second.shape()), to_string(shape));
  }
  if (parts.empty()) fail_input("the model's {} has no elements", name);
  for (const Parameter& part : parts) {
    if (part.rows() < 1 || part.cols() < 1) fail_input("the model's {} has no elements", part.name);
    if (std::ranges::count(parameters_.list(), part.name, &Parameter::name) +
            std::ranges::count(parts, part.name, &Parameter::name) >
        1) {
      fail_input("the model declares {} twice; give one of them another name", part.name);
    }
  }
  const Value place = parameters_.add(std::move(parts), shape.rows);
  return declared_[name] = make(
             graph, {.op = ir::Op::parameter, .shape = shape, .a = place.offset, .name = name});
}

Expr ModelBuilder::vector(const std::string& name, int64_t size, Init init, Role role) {
  return declare(full_name(name), {{full_name(name), {size}, role, init}}, {1, size});
}

Expr ModelBuilder::matrix(const std::string& name, int64_t rows, int64_t cols, Init init,
                          Role role) {
  const bool is_padded = role != Role::matrix && rows == config.vocab;
  return declare(full_name(name), {{full_name(name), {rows, cols}, role, init}},
                 {is_padded ? config.padded_vocab() : rows, cols});
}

Expr ModelBuilder::embedding(const std::string& name, Expr ids, int64_t rows, int64_t cols,
                             Init init) {
  const ir::Label label(graph, name);
  return gather(matrix(name, rows, cols, init, Role::embedding), ids);
}

Expr ModelBuilder::sparse_embedding(const std::string& name, Expr ids, int64_t rows, int64_t cols,
                                    Init init) {
  const ir::Label label(graph, name);
  return gather(matrix(name, rows, cols, init, Role::table), ids);
}

Expr ModelBuilder::linear(const std::string& name, Expr x, int64_t outputs, Init init, bool bias) {
  return linears(name, x, {{name, outputs}}, init, bias).front();
}

std::vector<Expr> ModelBuilder::linears(const std::string& name, Expr x, const Parts& parts,
                                        Init init, bool bias) {
  std::vector<Parameter> matrices, biases;
  int64_t width = 0;
  for (const auto& [part, outputs] : parts) {
    matrices.push_back({full_name(part), {outputs, x.cols()}, Role::matrix, init});
    biases.push_back({full_name(part) + ".bias", {outputs}, Role::vector});
    width += outputs;
  }
  const Expr weight = declare(full_name(name), matrices, {width, x.cols()});

  const int64_t uses = ++matmuls_[full_name(name)];
  const std::string outer_label = std::exchange(graph.origin.label, name);
  Expr all = matmul(x, weight, full_name(name) + (uses > 1 ? fmt::format("#{}", uses) : ""));
  graph.origin.label = "bias";
  if (bias) all = all + declare(full_name(name) + ".bias", biases, {1, width});
  graph.origin.label = outer_label;

  std::vector<Expr> results;
  int64_t first = 0;
  for (const auto& [part, outputs] : parts) {
    results.push_back(slice(all, first, outputs));
    first += outputs;
  }
  return results;
}

Expr ModelBuilder::seed() { return input(graph, kSeedInput, "seed"); }

Expr ModelBuilder::random(int64_t cols) {
  const ir::Label label(graph, "random");
  return uniform(seed(), cols);
}

Expr ModelBuilder::is_training() { return seed() > 0; }

}  // namespace stoker
