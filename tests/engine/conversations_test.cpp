#include "backend/cpu/cpu_device.h"
#include "core/token_marks.h"
#include "engine/card_like.h"
#include "engine/runs.h"

// tests/python/test_conversations.py compares the CPU's own schedule with transformers.
namespace stoker::testing {
namespace {

Step step_on_examples(Device& device, const PlanRequest& request, const Target& target) {
  std::vector<int32_t> rows = random_rows(request);
  for (size_t at = 0; at < rows.size(); ++at) {
    if (at % 11 == 0) rows[at] |= kStartsExample;
    if (at % 11 < 4) rows[at] |= kUnscored;
  }
  Engine engine(device, plan_run(request, target));
  randomize(engine);
  engine.poison_arena();
  Step step{engine.compute_gradients(rows), {}, engine.plan()};
  for (const Parameter& parameter : step.plan.weights.parameters.list()) {
    step.gradients[parameter.name] = engine.read(parameter.in(Region::gradients));
  }
  return step;
}

class Conversations : public ::testing::TestWithParam<std::string> {
 protected:
  std::unique_ptr<Device> cpu = open_cpu_device(1);
  const Target& own = cpu->select_kernels({});
  PlanRequest request = small_request(GetParam());
};

TEST_P(Conversations, GiveTheSameStepUnderACardsSchedule) {
  request.conversations = true;
  const Step truth = step_on_examples(*cpu, request, own);
  request.micro_batch = 2;
  request.recompute = Recompute::layers;
  expect_same_step(step_on_examples(*cpu, request, CardLike(own, DType::f32)), truth, 1e-4, 1e-3);
}

TEST_P(Conversations, LeaveRowsOfTextAsTheyAre) {
  const Step truth = run_step(*cpu, request);
  request.conversations = true;
  expect_same_step(run_step(*cpu, request), truth, 1e-5, 1e-4);
}

INSTANTIATE_TEST_SUITE_P(Models, Conversations, ::testing::ValuesIn(kSmallModels));

}  // namespace
}  // namespace stoker::testing
