// The attention that a card gets for heads that no preset has.
#include <gtest/gtest.h>

#include "engine/narrow_keys.h"
#include "gpu/schedules/planned.h"
#include "train/setup.h"

namespace stoker::testing {
namespace {

TEST(NarrowKeys, LeaveEachCardItsFirstChoice) {
  Config config = kPresets.front().config({"model.layers=2"});
  config.model.definition = define<NarrowKeys<64>>;
  for (const auto& [name, kernel] : {std::pair{"h100", "hopper"}, {"a100", "portable"}}) {
    const GpuCard card = card_named(name);
    const PlanRequest request = plan_request(config, Purpose::training, card, card.memory_bytes);
    EXPECT_EQ(target_for(card, request.kernels())->kernel_name(op::Attention{}), kernel);
  }
}

}  // namespace
}  // namespace stoker::testing
