#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ir/expr.h"
#include "model/model_config.h"
#include "model/parameters.h"

namespace stoker {

using ir::concat;  // a braced list does not find it
using ir::Expr;

// The numbers of a model's inputs.
enum ModelInput : uint8_t { kTokensInput, kTargetsInput, kSeedInput, kModelInputs };

// A model as the compiler takes it. The graph's one root is each token's loss.
struct TracedModel {
  ir::Graph graph;
  Parameters parameters;
};

// The model that a config describes. Throws InputError when its shapes do not fit.
TracedModel trace(const ModelConfig& config);

inline Init constant_init(double value) { return {Init::Kind::constant, value}; }
inline Init normal_init(double deviation) { return {Init::Kind::normal, deviation}; }
inline Init uniform_init(double bound) { return {Init::Kind::uniform, bound}; }
inline Init uniform_init(double low, double high) {
  return {Init::Kind::uniform, (high - low) / 2, (high + low) / 2};
}
// Evenly spaced, from the first element to the last.
inline Init ramp_init(double first, double last) { return {Init::Kind::ramp, last - first, first}; }

// The base of every model: it has the inputs, and declares parameters. Inside a layer their names
// get the prefix "layers.N.". A name that is declared again gives the same parameter.
class ModelBuilder {
 public:
  using Parts = std::vector<std::pair<std::string, int64_t>>;  // names and outputs

  explicit ModelBuilder(const ModelConfig& model);
  ModelBuilder(const ModelBuilder&) = delete;
  ModelBuilder& operator=(const ModelBuilder&) = delete;
  virtual ~ModelBuilder() = default;

  // Each token's loss, (tokens, 1). Training lowers its mean, and validation reports it, so
  // multiply any further term by is_training(). Sampling uses the head_loss that is made first.
  virtual Expr loss() = 0;

  TracedModel finish();

  // -1 leaves the layers.
  void enter_layer(int64_t index) { graph.origin.layer = static_cast<int32_t>(index); }
  int64_t layer() const { return graph.origin.layer; }

  // (1, size)
  Expr vector(const std::string& name, int64_t size, Init init, Role role = Role::vector);
  // (rows, cols), with zero rows after those up to a multiple of 128 if it has a row for each id.
  Expr matrix(const std::string& name, int64_t rows, int64_t cols, Init init,
              Role role = Role::matrix);

  // A learned table's row for each token.
  Expr embedding(const std::string& name, Expr ids, int64_t rows, int64_t cols, Init init);
  // The same, for a table so large that a step should pay only for the rows that it reads. The
  // optimizer leaves the other rows and their state as they are.
  Expr sparse_embedding(const std::string& name, Expr ids, int64_t rows, int64_t cols,
                        Init init = {});

  Expr linear(const std::string& name, Expr x, int64_t outputs, Init init, bool bias = false);
  // Several projections of one input. Each is a parameter of its own, and they share their
  // gradients' matmuls.
  std::vector<Expr> linears(const std::string& name, Expr x, const Parts& parts, Init init,
                            bool bias = false);

  // A number that can change from run to run without compiling anything.
  Expr setting(double value) { return ir::setting(graph, value); }
  Expr position() { return ir::position(graph); }

  // (tokens, cols), uniform from 0 to 1. They follow from train.seed, the step and each
  // sequence's tokens, so a resumed run draws the same ones.
  Expr random(int64_t cols);
  // 1 while training and 0 while evaluating.
  Expr is_training();

  const ModelConfig& config;
  ir::Graph graph;
  const Expr tokens, targets;  // integers, (tokens, 1)

 private:
  std::string full_name(const std::string& name) const;
  Expr declare(const std::string& name, std::vector<Parameter> parts, ir::Shape shape);
  Expr seed();

  Parameters parameters_;
  std::map<std::string, Expr> declared_;
  std::map<std::string, int64_t> matmuls_;
};

// For ModelConfig::definition.
template <typename Model>
TracedModel define(const ModelConfig& config) {
  return Model(config).finish();
}

}  // namespace stoker
