#pragma once

#include "core/tensor.h"
#include "kernels/launch.h"

namespace stoker::kernels {

// op::Sort defines it.
void sort_rows(Tensor index, int64_t limit, Tensor order, Tensor keys, Tensor workspace,
               cudaStream_t stream);
int64_t sort_workspace_bytes(int64_t rows);

}  // namespace stoker::kernels
