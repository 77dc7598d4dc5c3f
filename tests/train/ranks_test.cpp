#include <gmock/gmock.h>

#include "core/scratch_folder.h"
#include "ranks/gpu_choice.h"

namespace stoker {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

Placement on_one_host(int64_t rank, int64_t count) { return {rank, count, rank, count}; }

TEST(Ranks, EachTakesItsOwnOfTheGpusThatAllSee) {
  const GpuChoice choice = choose_gpu(on_one_host(3, 8), 8);
  EXPECT_EQ(choice.index, 3);
  EXPECT_EQ(choice.warning, "");
  EXPECT_EQ(choose_gpu({.rank = 0, .count = 2}, 1).warning, "");  // two hosts with one each
}

TEST(Ranks, OneVisibleGpuEachIsUsedAndItsCostIsToldOnce) {
  EXPECT_THAT(choose_gpu(on_one_host(0, 8), 1).warning,
              AllOf(HasSubstr("NVLink"), HasSubstr("--gpu-bind=none")));
  const GpuChoice other = choose_gpu(on_one_host(5, 8), 1);
  EXPECT_EQ(other.index, 0);
  EXPECT_EQ(other.warning, "");
}

TEST(Ranks, HiddenGpusAreNamedAsACauseOfTooFew) {
  EXPECT_THAT(error_of([] { choose_gpu(on_one_host(2, 4), 2); }),
              AllOf(HasSubstr("4 ranks but 2 GPUs"), HasSubstr("CUDA_VISIBLE_DEVICES")));
  Placement forked = on_one_host(0, 2);
  forked.copies = 2;
  EXPECT_THAT(error_of([&] { choose_gpu(forked, 1); }), HasSubstr("2 ranks but 1 GPUs"));
}

}  // namespace
}  // namespace stoker
