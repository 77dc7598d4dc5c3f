#pragma once

#include "compile/passes/passes.h"

namespace stoker::partitioning {

// Where each node of a graph lies if it is stored, and in which format.
class Placement {
 public:
  Placement(const ir::Graph& graph, const std::vector<std::vector<ir::Id>>& users,
            const Frame& frame, const Target& target, Graph& schedule);

  Value of(ir::Id id);
  // As a matmul or a gather reads it: parameters are in the compute type.
  Value as_weight(ir::Id id);
  // The copies of a quantize node, or of a concat of those, that matmuls and bodies read.
  Fp8Values fp8(ir::Id id);
  bool is_fp8(ir::Id id) const;

  // An FP8 matmul's layout, which says which of those copies it reads.
  MatmulLayout fp8_layout(const ir::Node& matmul) const;

  // Whether its operand's kernel does this accumulate or output itself.
  bool is_done_by_operand(ir::Id sink) const;

  DType compute_type() const { return schedule_->compute_type(); }
  int64_t rows(const ir::Shape& shape) const {
    return shape.rows == ir::kTokens ? frame_->tokens : shape.rows;
  }
  // What storing it costs, in bytes a row.
  int64_t row_bytes(ir::Id id) const { return graph_[id].shape.cols * size_of(dtype_of(id)); }

 private:
  struct Within {
    ir::Id concat = -1;
    int64_t first = 0;
  };

  DType dtype_of(ir::Id id) const;
  Value place(ir::Id id);
  Value temporary(const ir::Shape& shape, DType dtype, bool transposed = false);
  bool is_read_as(ir::Id cast, bool transposed) const;

  const ir::Graph& graph_;
  const std::vector<std::vector<ir::Id>>& users_;
  const Frame* frame_;
  Graph* schedule_;
  bool transposes_fp8_operand_;
  std::vector<bool> meets_tensor_cores_, is_statistic_;
  std::vector<Within> within_;
  std::vector<Value> values_;
  std::map<ir::Id, Fp8Values> fp8_;
};

}  // namespace stoker::partitioning
