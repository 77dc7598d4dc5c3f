#pragma once

#include <string>
#include <vector>

#include "compile/ops.h"
#include "ir/graph.h"

namespace stoker {

struct Node {
  KernelOp op;
  Phase phase = Phase::forward;
  int32_t layer = -1;  // -1 outside the layers
  std::string label;   // what the op is for, such as "up"; the same in every layer
  std::string remark;  // for `plan`: why it is not in FP8
};

// Which side of a temporary has an entry for each token.
enum class TokenAxis : uint8_t { none, rows, cols };

// A schedule: kernels in the order that they run, and the temporaries between them.
class Graph {
 public:
  explicit Graph(DType compute_type) : compute_type_(compute_type) {}

  Value temporary(int64_t rows, int64_t cols, DType dtype, TokenAxis axis = TokenAxis::none) {
    temporaries_.push_back({{buffer_count(), dtype, 0, rows, cols}, axis});
    return temporaries_.back().whole;
  }

  void append(KernelOp op, const ir::Origin& origin = {}) {
    nodes.push_back({std::move(op), origin.phase, origin.layer, origin.label, origin.remark});
  }

  DType compute_type() const { return compute_type_; }
  int32_t buffer_count() const { return kRegionCount + static_cast<int32_t>(temporaries_.size()); }
  Value whole_temporary(int32_t buffer) const {
    return temporaries_.at(buffer - kRegionCount).whole;
  }
  TokenAxis token_axis(int32_t buffer) const { return temporaries_.at(buffer - kRegionCount).axis; }

  std::vector<Node> nodes;

 private:
  struct Temporary {
    Value whole;
    TokenAxis axis;
  };

  DType compute_type_;
  std::vector<Temporary> temporaries_;
};

}  // namespace stoker
