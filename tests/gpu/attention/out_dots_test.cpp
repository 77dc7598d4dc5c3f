// The backward pass when a matmul has already taken each head's dot product of out and d_out.
#include <gtest/gtest.h>

#include "kernels/attention_kernels.h"
#include "kernels/attention_problem.h"
#include "kernels/attention_reference.h"

namespace stoker::kernels {
namespace {

std::vector<uint16_t> download(const HeadTensor& tensor, const AttentionShape& shape) {
  std::vector<uint16_t> bits(shape.batch * tensor.batch_stride);
  check(cudaMemcpy(bits.data(), tensor.data, bits.size() * sizeof(uint16_t), cudaMemcpyDefault),
        "downloading");
  return bits;
}

std::vector<float> dots_of(const AttentionBackward& pass) {
  const AttentionShape& shape = pass.forward.shape;
  const std::vector<uint16_t> out = download(pass.forward.out, shape);
  const std::vector<uint16_t> d_out = download(pass.d_out, shape);
  std::vector<float> dots;
  for (int64_t head = 0; head < shape.heads; ++head) {
    for (int64_t token = 0; token < shape.batch * shape.length; ++token) {
      const int64_t start = (token * shape.heads + head) * shape.head_size;
      double dot = 0;
      for (int64_t i = start; i < start + shape.head_size; ++i) {
        dot += double{bf16_to_float(out[i])} * bf16_to_float(d_out[i]);
      }
      dots.push_back(static_cast<float>(dot));
    }
  }
  return dots;
}

TEST(GivenDots, StandInForTheResult) {
  const AttentionKernel* hopper = find_attention_kernel("hopper");
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (hopper == nullptr || major != 9) GTEST_SKIP() << "needs a Hopper card and a build for it";
  for (const AttentionShape& shape : {AttentionShape{2, 1, 1, 1, 128, 1},
                                      {3, 331, 4, 2, 128, 150},
                                      {3, 331, 5, 5, 64, 331},
                                      {3, 331, 4, 2, 128, 150, 64},
                                      {3, 331, 4, 2, 256, 150}}) {
    const AttentionProblem problem(*hopper, shape);
    problem.run();
    AttentionBackward pass = problem.arguments();
    const DeviceBuffer dots(dots_of(pass));
    pass.out_dots = dots.as<float>();
    pass.forward.out = {};
    check(cudaMemset(pass.d_q.data, 0xFF, shape.batch * pass.d_q.batch_stride * sizeof(uint16_t)),
          "poisoning the gradients");
    hopper->backward(pass, nullptr);
    EXPECT_EQ(judge_attention(problem.arguments()).faults, "");
  }
}

}  // namespace
}  // namespace stoker::kernels
