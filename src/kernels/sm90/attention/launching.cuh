#pragma once

#include <cuda_bf16.h>

#include <algorithm>

#include "kernels/attention.h"
#include "kernels/needs/hopper_attention.h"
#include "kernels/sm90/attention/tiles.cuh"
#include "kernels/tensor_map.h"

// What both passes do with a caller's tensors and shapes. Generated kernels see none of it.
namespace stoker::kernels::hopper {

// Visits with the sizes of v and of k that the kernel has, for heads that are not wide.
template <typename Visit>
void with_kernel_sizes(const AttentionShape& shape, const Visit& visit) {
  if (shape.head_size <= 64) return visit.template operator()<64, 64>();
  if (shape.query_size() <= 64) return visit.template operator()<128, 64>();
  if (shape.head_size <= 96) return visit.template operator()<96, 96>();
  if (shape.query_size() <= 96) return visit.template operator()<128, 96>();
  visit.template operator()<128, 128>();
}

// Its box is one panel of `rows` rows.
inline TensorMap make_head_map(const HeadTensor& tensor, const AttentionShape& shape, int64_t heads,
                               int64_t channels, int rows) {
  return make_tensor_map(tensor.data, sizeof(__nv_bfloat16),
                         {{channels, 1, kPanelWidth},
                          {shape.length, tensor.position_stride, rows},
                          {heads, tensor.head_stride},
                          {shape.batch, tensor.batch_stride}});
}

// For q and k.
inline TensorMap make_key_map(const HeadTensor& tensor, const AttentionShape& shape, int64_t heads,
                              int rows) {
  return make_head_map(tensor, shape, heads, shape.query_size(), rows);
}

// For v, out and d_out.
inline TensorMap make_value_map(const HeadTensor& tensor, const AttentionShape& shape,
                                int64_t heads, int rows) {
  return make_head_map(tensor, shape, heads, shape.head_size, rows);
}

// Of one sequence's k and v in one head, or its q and d_out.
inline int64_t head_pair_bytes(const AttentionShape& shape) {
  return shape.length * (shape.query_size() + shape.head_size) * int64_t{sizeof(__nv_bfloat16)};
}

__device__ __forceinline__ __nv_bfloat16* row_of(const HeadTensor& tensor, Place at) {
  return static_cast<__nv_bfloat16*>(tensor.data) + at.batch * tensor.batch_stride +
         at.position * tensor.position_stride + at.head * tensor.head_stride;
}

// Launches one block for each multiprocessor, or fewer if there is less work.
template <typename Storage, typename Arguments>
void launch_persistent(void (*kernel)(Arguments), int blocks, int threads,
                       const Arguments& arguments, cudaStream_t stream, const char* name) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Storage)),
        name);
  kernel<<<blocks, threads, sizeof(Storage), stream>>>(arguments);
  check_launch(name);
}

}  // namespace stoker::kernels::hopper
