#pragma once

#include <optional>

#include "backend/cards.h"
#include "compile/ops.h"

namespace stoker::cuda {

// A matmul as cuBLASLt takes it: at most a bias and a residual are added on the way out.
struct PlainForm {
  Value out, bias, residual;
};

std::optional<PlainForm> plain_form(const op::Matmul& op);

bool is_fp8_weight_gradient(const op::Matmul& op);

// The card can run them, and planning_build() holds them.
bool has_hopper_kernels(const GpuCard& card);

// Which implementations can run a matmul with its whole epilogue.
struct MatmulKernels {
  bool cublas = false;
  bool hopper = false;
};

MatmulKernels kernels_for(const op::Matmul& op, const GpuCard& card, bool deterministic);

}  // namespace stoker::cuda
