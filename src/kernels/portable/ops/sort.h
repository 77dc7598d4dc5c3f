#pragma once

#include "core/tensor.h"
#include "kernels/launch.h"
#include "kernels/needs/workspaces.h"

namespace stoker::kernels {

// op::Sort defines it.
void sort_rows(Tensor index, int64_t limit, Tensor order, Tensor keys, Tensor workspace,
               cudaStream_t stream);

}  // namespace stoker::kernels
