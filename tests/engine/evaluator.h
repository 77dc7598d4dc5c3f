#pragma once

#include <map>
#include <span>
#include <vector>

#include "compile/passes/passes.h"

namespace stoker::testing {

// The IR's meaning, as plainly as it can be written: one node at a time, in float64, sharing no
// code with the compiler or a backend.
class Evaluator {
 public:
  struct Inputs {
    int64_t length = 0;
    std::vector<std::vector<int32_t>> columns;  // by ModelInput: a number for each token
    std::vector<double> parameters;             // flat, as in Region::master
    // For a graph with a backward pass. With no scales, a quantize node rounds nothing.
    double loss_scale = 0;
    std::vector<std::pair<DType, float>> fp8_scales;
  };

  struct Matrix {
    int64_t rows = 0, cols = 0;
    std::vector<double> floats;
    std::vector<int64_t> ints;
    std::vector<Matrix> results;  // a heavy op's further ones

    double& operator()(int64_t row, int64_t col) { return floats[row * cols + col]; }
    double operator()(int64_t row, int64_t col) const { return floats[row * cols + col]; }
  };

  Evaluator(ir::Graph graph, Inputs inputs);

  // The first root: for a model, each token's loss.
  const std::vector<double>& result() const { return values_[graph_.roots.front()].floats; }

  // What the accumulate nodes add up to, flat like the parameters.
  std::vector<double> gradients() const;

  // How the result's mean changes as the parameters from `offset` on move along `direction`, by
  // central differences. What passes no gradient is held still.
  double slope(int64_t offset, std::span<const double> direction) const;

 private:
  double moved_mean(int64_t offset, std::span<const double> direction, double distance) const;

  ir::Graph graph_;
  Inputs inputs_;
  std::vector<bool> live_;
  std::vector<Matrix> values_;
};

}  // namespace stoker::testing
