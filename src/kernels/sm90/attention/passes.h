#pragma once

#include "kernels/attention.h"
#include "kernels/sm90/attention/layout.h"

// The parts of hopper_attention(). They expect a shape that it supports.
namespace stoker::kernels::hopper {

void attention_forward(const AttentionForward& pass, cudaStream_t stream);
void attention_backward(const AttentionBackward& pass, cudaStream_t stream);

// What those two call for wide heads.
void wide_attention_forward(const AttentionForward& pass, cudaStream_t stream);
void wide_query_gradients(const AttentionBackward& pass, const WideStatistics* statistics,
                          cudaStream_t stream);
void wide_key_gradients(const AttentionBackward& pass, const TensorMap& statistics,
                        cudaStream_t stream);

}  // namespace stoker::kernels::hopper
