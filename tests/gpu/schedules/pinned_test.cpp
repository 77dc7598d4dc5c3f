// Each preset's schedule on an H100 is the text file of its name. After a change that is meant, run
// this from the repository's root with STOKER_REWRITE_SCHEDULES=1, and read the files' diff.
#include <gtest/gtest.h>

#include <cstdlib>

#include "core/arithmetic.h"
#include "core/files.h"
#include "gpu/schedules/planned.h"
#include "report/plan_report.h"

namespace stoker::testing {
namespace {

using H100Schedule = ::testing::TestWithParam<Preset>;

TEST_P(H100Schedule, IsThePinnedOne) {
  const Planned planned(GetParam().config(), "h100");
  const std::string schedule = plan_schedule(planned.plan, *planned.target);
  const std::string path = "tests/gpu/schedules/" + GetParam().name() + ".txt";
  if (std::getenv("STOKER_REWRITE_SCHEDULES") != nullptr) write_file(path, schedule);
  EXPECT_EQ(read_file(path, kMiB), schedule)
      << "If this is meant, run again with STOKER_REWRITE_SCHEDULES=1";
}

INSTANTIATE_TEST_SUITE_P(Presets, H100Schedule, ::testing::ValuesIn(kPresets),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Nanochat, H100Schedule,
                         ::testing::Values(Preset{"nanochat", "bf16", 64, kDepth12}),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Tiny, H100Schedule, ::testing::Values(Preset{"tiny", "bf16", 8}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace stoker::testing
