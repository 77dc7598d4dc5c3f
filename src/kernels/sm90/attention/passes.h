#pragma once

#include "kernels/attention.h"

// The parts of hopper_attention(). They expect a shape that it supports.
namespace stoker::kernels::hopper {

void attention_forward(const AttentionForward& pass, cudaStream_t stream);
void attention_backward(const AttentionBackward& pass, cudaStream_t stream);

}  // namespace stoker::kernels::hopper
