#include "kernels/portable/ops/lookups.h"
#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {
namespace {

__global__ void slots_kernel(const int32_t* keys, int count, const int32_t* pass, int first,
                             int stride, int32_t* slots, int32_t* rows) {
  const int64_t place = thread_index();
  if (place >= count) return;
  const int key = keys[place];
  // Most runs are short, so the search for this one's beginning doubles its steps first.
  int begins = place, step = 1;
  for (; begins >= step && keys[begins - step] == key; step *= 2) begins -= step;
  for (; step > 0; step /= 2) {
    if (begins >= step && keys[begins - step] == key) begins -= step;
  }
  const int start = first + *pass * stride;
  slots[place] = start + begins;
  rows[start + place] = begins == place ? key : -1;
}

// A warp takes a slot of the segment. `slot_of` is never cleared: an entry counts only if it names
// an earlier slot that has this row, and there is at most one of those.
__global__ void merge_kernel(int32_t* rows, Tensor values, int start, int count,
                             uint32_t* slot_of) {
  if (thread_index() / kWarp >= count) return;
  const int slot = start + thread_index() / kWarp, lane = threadIdx.x % kWarp;
  const int row = rows[slot];
  if (row < 0) return;
  const uint32_t earlier = slot_of[row];
  const bool is_first = earlier >= start || rows[earlier] != row;
  __syncwarp();
  if (lane == 0 && is_first) slot_of[row] = slot;
  if (is_first) return;
  if (lane == 0) rows[slot] = -1;
  float* __restrict__ to = values.as<float>() + earlier * values.cols;
  const float* __restrict__ from = values.as<float>() + slot * values.cols;
#pragma unroll 8
  for (int column = lane; column < values.cols; column += kWarp) to[column] += from[column];
}

}  // namespace

void slots(Tensor keys, Tensor pass, Tensor slots, Tensor rows, int64_t first, int64_t stride,
           cudaStream_t stream) {
  slots_kernel<<<ceil_div(keys.rows, kThreads), kThreads, 0, stream>>>(
      keys.as<int32_t>(), keys.rows, pass.as<int32_t>(), first, stride, slots.as<int32_t>(),
      rows.as<int32_t>());
  check_launch("slots");
}

void merge_slots(Tensor rows, Tensor values, int64_t segment, Tensor workspace,
                 cudaStream_t stream) {
  for (int64_t start = 0; start < rows.rows; start += segment) {
    merge_kernel<<<ceil_div(segment * kWarp, kThreads), kThreads, 0, stream>>>(
        rows.as<int32_t>(), values, start, segment, workspace.as<uint32_t>());
  }
  check_launch("merge_slots");
}

}  // namespace stoker::kernels
