#pragma once

#include "core/tensor.h"
#include "kernels/launch.h"

// The ops of these names in compile/ops.h define them.
namespace stoker::kernels {

void slots(Tensor keys, Tensor pass, Tensor slots, Tensor rows, int64_t first, int64_t stride,
           cudaStream_t stream);

// The workspace has an i32 for each row of the table.
void merge_slots(Tensor rows, Tensor values, int64_t segment, Tensor workspace,
                 cudaStream_t stream);

void match(Tensor ids, Tensor out, int64_t length, int64_t longest, cudaStream_t stream);

}  // namespace stoker::kernels
