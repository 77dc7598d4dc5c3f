// The trial launch, given kernels that are broken on purpose.
#include <gmock/gmock.h>

#include "backend/cuda/attention_trial.h"
#include "backend/machine.h"
#include "core/error.h"

namespace stoker::cuda {
namespace {

using kernels::AttentionBackward;
using kernels::AttentionForward;
using kernels::portable_attention;
using testing::HasSubstr;

class AttentionTrial : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string obstacle = gpu_obstacle(0); !obstacle.empty()) GTEST_SKIP() << obstacle;
  }

  std::string verdict() const { return try_attention(kernel_, request_); }

  kernels::AttentionKernel kernel_ = portable_attention();
  KernelRequest request_ = {.heads = {4, 2, 64, 2048}, .window = 1024, .document_mask = false};
};

TEST_F(AttentionTrial, PassesASoundKernel) { EXPECT_EQ(verdict(), ""); }

TEST_F(AttentionTrial, CatchesADroppedWindow) {
  kernel_.forward = [](const AttentionForward& f, cudaStream_t stream) {
    AttentionForward unlimited = f;
    unlimited.shape.window = f.shape.length;
    portable_attention().forward(unlimited, stream);
  };
  EXPECT_THAT(verdict(), HasSubstr("wrong numbers. out:"));
}

TEST_F(AttentionTrial, CatchesADroppedDocumentMask) {
  request_.document_mask = true;
  kernel_.forward = [](const AttentionForward& f, cudaStream_t stream) {
    AttentionForward unmasked = f;
    unmasked.document_start = nullptr;
    portable_attention().forward(unmasked, stream);
  };
  EXPECT_THAT(verdict(), HasSubstr("wrong numbers. out:"));
}

TEST_F(AttentionTrial, CatchesUnwrittenGradients) {
  kernel_.backward = [](const AttentionBackward&, cudaStream_t) {};
  EXPECT_THAT(verdict(), HasSubstr("wrong numbers. d_q:"));
}

TEST_F(AttentionTrial, ReportsAFailureAtFullLengthAndLeavesTheGpuUsable) {
  kernel_.forward = [](const AttentionForward& f, cudaStream_t stream) {
    if (f.shape.length == 2048) fail_run("no plan for this length");
    portable_attention().forward(f, stream);
  };
  EXPECT_EQ(verdict(), "no plan for this length");
  EXPECT_EQ(try_attention(portable_attention(), request_), "");
}

TEST_F(AttentionTrial, WideHeadsPassOnTheFirstChoice) {
  request_.heads.head_size = 256;
  request_.document_mask = true;
  const GpuCard card = inspect_gpus().cards[0];
  EXPECT_STREQ(select_attention(card, request_).name, planned_attention(card, request_).name);
}

}  // namespace
}  // namespace stoker::cuda
