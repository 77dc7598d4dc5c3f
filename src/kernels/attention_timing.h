#pragma once

#include <array>

#include "kernels/attention.h"
#include "kernels/attention_problem.h"

namespace stoker::kernels {

struct NamedAttentionShape {
  const char* name;
  AttentionShape shape;
};

// Batch, length, heads, KV heads, head size, window, and the size of q and k if they are narrower.
inline constexpr std::array<NamedAttentionShape, 8> kAttentionWorkloads = {{
    {"gpt2", {64, 1024, 12, 12, 64, 1024}},
    {"autoresearch-long", {128, 2048, 4, 4, 128, 2048}},
    {"autoresearch-short", {128, 2048, 4, 4, 128, 1024}},
    {"llama", {16, 2048, 12, 6, 128, 2048}},
    {"gqa-window", {2, 4096, 128, 8, 128, 128}},
    {"long", {1, 16384, 16, 16, 128, 16384}},
    {"wide", {16, 2048, 6, 3, 256, 2048}},
    {"narrow-keys", {128, 2048, 4, 4, 128, 2048, 64}},
}};

struct AttentionTimes {
  double forward_ms = 0;
  double backward_ms = 0;  // with every pass before and after its main kernel
  // Unmasked query-key pairs alone count. Forward, a channel of k or of v takes 2 FLOPs. Backward,
  // one of k takes 6 and one of v 4, however often a kernel repeats a product.
  double forward_tflops = 0;
  double backward_tflops = 0;
};

// Times each pass on random data for about `seconds`.
AttentionTimes time_attention(const AttentionKernel& kernel, const AttentionShape& shape,
                              double seconds, const AttentionProblemOptions& options = {});

}  // namespace stoker::kernels
