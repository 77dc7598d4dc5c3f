#include <algorithm>
#include <cstdio>

#include "backend/cpu/cpu_device.h"
#include "backend/machine.h"
#include "core/arithmetic.h"
#include "engine/runs.h"
#include "gpu/engine/on_gpu.h"

namespace stoker::testing {
namespace {

class SmallModel : public OnGpu, public ::testing::WithParamInterface<std::string> {
 protected:
  PlanRequest request = small_request(GetParam(), 204);
};

TEST_P(SmallModel, MatchesTheCpuFusedUnfusedAndRecomputed) {
  const Step truth = run_step(*open_cpu_device(), request);
  expect_same_step(run_step(*gpu, request), truth, 5e-3, 3e-2);
  request.recompute = Recompute::activations;
  expect_same_step(run_step(*gpu, request), truth, 5e-3, 3e-2);
  request.recompute = Recompute::layers;
  request.micro_batch = 1;
  expect_same_step(run_step(*gpu, request), truth, 5e-3, 3e-2);
  request.recompute = Recompute::none;
  request.fuse = false;
  request.attention = "portable";
  expect_same_step(run_step(*gpu, request), truth, 5e-3, 3e-2);
}

TEST_P(SmallModel, Fp8IsNearTheCpuFusedAndUnfused) {
  if (!gpu->card()->has_fp8()) GTEST_SKIP() << "this card has no FP8";
  const Step truth = run_step(*open_cpu_device(), request);
  request.fp8 = true;
  expect_same_step(run_step(*gpu, request), truth, 2e-2, 0.25);
  request.fuse = false;
  expect_same_step(run_step(*gpu, request), truth, 2e-2, 0.25);
}

TEST_P(SmallModel, DeterministicRunsHaveTheSameBits) {
  request.deterministic = true;
  expect_same_step(run_step(*gpu, request), run_step(*gpu, request), 0, 0);
}

INSTANTIATE_TEST_SUITE_P(Models, SmallModel, ::testing::ValuesIn(kSmallModels),
                         [](const auto& info) { return info.param; });

// Head size 128 is where Hopper's attention takes on the rotation's gradient.
TEST_F(OnGpu, WideHeadsMatchTheCpu) {
  for (const char* model : {"autoresearch", "llama"}) {
    PlanRequest request = small_request(model, 204);
    request.model.head_size = 128;
    const Step truth = run_step(*open_cpu_device(), request);
    expect_same_step(run_step(*gpu, request), truth, 5e-3, 3e-2);
    request.fp8 = gpu->card()->has_fp8();
    expect_same_step(run_step(*gpu, request), truth, 2e-2, 0.25);
  }
}

// So steep a softmax magnifies the rounding of the head's input, which moves a logit by about 0.1.
TEST_F(OnGpu, TargetsFarBehindTheBestTokenMatchTheCpu) {
  const PlanRequest request = small_request("llama", 204);
  const auto run = [&](Device& device) {
    return run_step(device, request, device.select_kernels(request.kernels()), kSteepHead);
  };
  expect_same_step(run(*gpu), run(*open_cpu_device()), 0.1, 0.1);
}

// The pass that is compared replays a CUDA graph.
TEST_F(OnGpu, CudnnAttentionMatchesTheCpu) {
  if (std::ranges::count(this_build().attention_kernels, "cudnn") == 0) {
    GTEST_SKIP() << "built without cuDNN";
  }
  for (const VendorLibrary& library : inspect_libraries()) {
    if (library.name == "cuDNN" && library.path.empty()) GTEST_SKIP() << library.error;
  }
  PlanRequest request = small_request("llama", 204);
  const Step truth = run_step(*open_cpu_device(), request);
  request.attention = "cudnn";
  expect_same_step(run_step(*gpu, request), truth, 5e-3, 3e-2);
}

class LargePass : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (gpu && gpu->free_bytes() < 44 * kGiB) GTEST_SKIP() << "needs 44 GiB of GPU memory";
  }

  Step run(PlanRequest request, int64_t micro_batch) {
    request.micro_batch = micro_batch;
    request.deterministic = true;  // spares the timing of matmuls
    return run_step(*gpu, request);
  }

  void expect_same(const PlanRequest& request, int64_t micro_batch, const Step& small) {
    const Step large = run(request, micro_batch);
    const double error = expect_same_step(large, small, 1e-4, 2e-3);
    std::printf("micro-batch %d: loss off by %.2g, gradients by at most %.2g\n",
                static_cast<int>(micro_batch), large.summary.loss - small.summary.loss, error);
  }
};

// A third of the rows lie past element 2^31 in the MLP's activations, and some do in QKV.
TEST_F(LargePass, OverTwoBillionElementsEqualsSmallPasses) {
  const PlanRequest request = request_for("autoresearch", {"model.layers=1"}, 768);
  ASSERT_GT(request.step_sequences * request.length * 3 * request.model.width, int64_t{1} << 31);
  expect_same(request, 768, run(request, 16));
}

TEST_F(LargePass, Gpt2AtMicroBatch16And128EqualsSmallPasses) {
  const PlanRequest request = request_for("gpt2", {}, 128);
  const Step small = run(request, 4);
  expect_same(request, 16, small);
  expect_same(request, 128, small);
}

}  // namespace
}  // namespace stoker::testing
