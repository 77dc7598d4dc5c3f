#pragma once

#include <cstdint>

#include "core/tensor.h"
#include "kernels/generated/arguments.h"
#include "kernels/module.h"
#include "kernels/needs/attention.h"

namespace stoker::kernels {

// A bf16 (batch, position, head, channel) tensor with contiguous channels. Strides count
// elements and are multiples of 8, so slices of a packed QKV matrix need no copy.
struct HeadTensor {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t position_stride = 0;
  int64_t head_stride = 0;
};

struct AttentionForward {
  AttentionShape shape;
  float scale = 0;  // multiplies the scores
  HeadTensor q, k, v, out;
  float* log_sum_exp = nullptr;  // (batch, heads, length), natural log of the scaled scores
  // Optional (batch, length): where each position's document starts. Earlier keys are hidden.
  const int32_t* document_start = nullptr;
  // Only where the kernel `casts_out`, and optional: a plain e4m3 copy of out, a row for each
  // token.
  Fp8Output fp8;
};

struct AttentionBackward {
  AttentionForward forward;  // with its results
  HeadTensor d_out, d_q, d_k, d_v;
  void* workspace = nullptr;  // 256-byte aligned, contents arbitrary
  bool deterministic = false;

  // Only where the kernel `takes_out_dots`, and optional: each head's sum of out * d_out, as
  // (heads, batch, length).
  const float* out_dots = nullptr;

  // Only where the kernel `takes_ending`, and optional: a generated kernel, through which those
  // gradients go that are absent above.
  const LoadedKernel* ending = nullptr;
  const BodyArguments* ending_arguments = nullptr;
};

// One implementation of attention.
struct AttentionKernel : AttentionNeeds {
  void (*forward)(const AttentionForward&, cudaStream_t);
  void (*backward)(const AttentionBackward&, cudaStream_t);
};

const AttentionKernel& hopper_attention();  // only with kHasHopperKernels
const AttentionKernel& portable_attention();

}  // namespace stoker::kernels
