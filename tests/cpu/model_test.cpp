// Whole models on the CPU: what must not change their results.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_device.h"
#include "cpu/small_models.h"
#include "cpu/workbench.h"
#include "runtime/engine.h"

namespace stoker::testing {
namespace {

class Model : public ::testing::TestWithParam<std::string> {
 protected:
  Model() {
    request.model = small_model(GetParam());
    request.optim = OptimConfig{.kind = GetParam() == "autoresearch" ? OptimizerKind::muon
                                                                     : OptimizerKind::adamw};
    request.length = request.model.context;
    request.step_sequences = 4;
  }

  Engine& start(int threads = 2) {
    engine_.reset();
    device_ = open_cpu_device(threads);
    engine_.emplace(*device_, plan_run(request, device_->select_kernels(request.kernels())));
    for (const Parameter& parameter : engine_->plan().weights.parameters.list()) {
      engine_->write(parameter.in(Region::master), lively_weights(parameter));
    }
    return *engine_;
  }

  // Every parameter's gradient after `updates` steps.
  Table gradients(Engine& engine, int updates, bool poison = false) const {
    const auto rows = random_tokens(request.step_sequences * (request.length + 1), request.model);
    for (int step = 0; step <= updates; ++step) {
      if (poison) engine.poison_arena();
      if (step > 0) engine.update({.step = static_cast<float>(step), .muon_momentum = 0.9F});
      if (poison) engine.poison_arena();
      EXPECT_TRUE(std::isfinite(engine.compute_gradients(rows).grad_norm));
    }
    const int64_t size = engine.plan().weights.parameters.padded_size();
    const auto values = engine.read(in_region(Region::gradients, DType::f32, 0, 1, size));
    return {1, size, {values.begin(), values.end()}};
  }

  PlanRequest request;

 private:
  std::unique_ptr<Device> device_;
  std::optional<Engine> engine_;
};

TEST_P(Model, AnyNumberOfThreadsGivesTheSameBits) {
  const Table alone = gradients(start(1), 2);
  for (const int threads : {2, 5})
    EXPECT_EQ(relative_error(gradients(start(threads), 2), alone), 0);
}

TEST_P(Model, AnArenaFullOfNanChangesNothing) {
  for (const bool fuse : {false, true}) {
    request.fuse = fuse;
    request.recompute = fuse ? Recompute::layers : Recompute::none;
    const Table clean = gradients(start(), 1);
    EXPECT_EQ(relative_error(gradients(start(), 1, true), clean), 0);
  }
}

TEST_P(Model, LaterTokensLeaveEveryBitOfEarlierLosses) {
  Engine& engine = start();
  const std::vector<int32_t> tokens = random_tokens(request.length, request.model);
  const std::vector<float> before = engine.row_losses(tokens, tokens);
  for (const int64_t edge : {1, 63, 64, 65, 128}) {
    std::vector<int32_t> changed = tokens;
    for (int64_t t = edge; t < request.length; ++t) changed[t] = tokens[t] == 0 ? 1 : 0;
    const std::vector<float> after = engine.row_losses(changed, tokens);
    EXPECT_EQ(std::ranges::mismatch(before, after).in1 - before.begin(), edge);
  }
}

INSTANTIATE_TEST_SUITE_P(Families, Model, ::testing::ValuesIn(kFamilies),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace stoker::testing
