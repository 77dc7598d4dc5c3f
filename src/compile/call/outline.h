#pragma once

#include <string>
#include <vector>

#include "core/value.h"
#include "ir/graph.h"

namespace stoker {

// A forward pass as another library hands it over: weights, activations and ids are all inputs,
// and the roots are its results.
struct Outline {
  struct Input {
    ir::Shape shape;
    DType dtype = DType::f32;
    bool needs_gradient = false;
    std::string name;
  };

  // By node: whether a gradient can flow through it to an input.
  std::vector<bool> learns() const;

  ir::Graph graph;
  std::vector<Input> inputs;  // by number
};

// Inputs that lie one below another in the flat parameters, with zero rows after them.
struct WeightBlock {
  Value whole;  // in Region::master
  std::vector<int64_t> inputs;
};

struct PackedWeights {
  ir::Graph graph;
  std::vector<WeightBlock> blocks;  // by offset
};

// A table without a gradient can stay an input, and so be read with all its precision.
enum class Frozen : uint8_t { in_place, packed };

// Turns the inputs that are weights into parameters, laid out as a preset's are. Matmuls on one
// operand become one matmul, and a weight gets the rows that tensor cores need.
PackedWeights pack_weights(const Outline& outline, Frozen frozen);

}  // namespace stoker
