#include <gmock/gmock.h>

#include "check/spoiled_device.h"
#include "check/touchy.h"
#include "engine/runs.h"
#include "gpu/engine/on_gpu.h"
#include "runtime/check/kernel_choice.h"

namespace stoker::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::IsEmpty;

class StartUpCheck : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!gpu) return;
    if (gpu->card()->architecture != 90) GTEST_SKIP() << "these are the choices of sm_90";
    spoiled.emplace(std::move(gpu));
    request.model.layers = 2;
  }

  // The step that follows is right, too.
  std::vector<std::string> fallbacks_from(const std::string& wrong_kernel) {
    spoiled->spoil(wrong_kernel);
    const ChosenKernels chosen = choose_kernels(*spoiled, request, {.check = true});
    const PlanRequest& sound = chosen.plan.request;
    request.fp8 = false;
    expect_same_step(run_step(*spoiled, sound, *chosen.target),
                     run_step(*open_device("cpu"), request), sound.fp8 ? 2e-2 : 5e-3,
                     sound.fp8 ? 0.25 : 3e-2);
    return chosen.findings.fallbacks;
  }

  std::optional<SpoiledDevice> spoiled;
  PlanRequest request = small_request("autoresearch", 204);
};

TEST_F(StartUpCheck, GoesFromFp8ToBf16) {
  request.fp8 = true;
  EXPECT_THAT(fallbacks_from("down.d_weight: matmul(fp8)"),
              ElementsAre(EndsWith("train.precision=bf16")));
}

TEST_F(StartUpCheck, TakesAnotherAttention) {
  EXPECT_THAT(fallbacks_from("attention on hopper"),
              ElementsAre(EndsWith("train.attention=portable")));
}

TEST_F(StartUpCheck, GoesFromHopperToPortable) {
  EXPECT_THAT(fallbacks_from("relu2 on hopper"), ElementsAre(EndsWith("train.kernels=portable")));
}

TEST_F(StartUpCheck, RaisesNoAlarmOverRounding) {
  request.model.definition = define<Touchy>;
  for (const bool fp8 : {false, true}) {
    request.fp8 = fp8;
    EXPECT_THAT(choose_kernels(*spoiled, request, {.check = true}).findings.fallbacks, IsEmpty());
  }
}

}  // namespace
}  // namespace stoker::testing
