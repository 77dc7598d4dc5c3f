// Which sizes each kernel takes. None of this needs a GPU.
#include <gtest/gtest.h>

#include "kernels/needs/attention.h"

namespace stoker::kernels {
namespace {

AttentionShape with_sizes(int64_t head_size, int64_t key_size = 0) {
  return {2, 512, 4, 2, head_size, 512, key_size};
}

TEST(AttentionSizes, HopperTakesMultiplesOf8UpTo256) {
  for (int64_t size = 4; size <= 272; size += 4) {
    EXPECT_EQ(kHopperNeeds.unsupported(with_sizes(size)) == nullptr, size % 8 == 0 && size <= 256)
        << size;
  }
}

TEST(AttentionSizes, OnlyHopperTakesNarrowerKeys) {
  for (const AttentionNeeds* needs : {&kHopperNeeds, &kPortableNeeds, &kCudnnNeeds}) {
    SCOPED_TRACE(needs->name);
    EXPECT_EQ(needs->unsupported(with_sizes(128, 64)) == nullptr, needs == &kHopperNeeds);
    EXPECT_STREQ(needs->unsupported(with_sizes(128, 128)), nullptr);
    EXPECT_STRNE(needs->unsupported(with_sizes(128, 60)), nullptr);
    EXPECT_STRNE(needs->unsupported(with_sizes(64, 128)), nullptr);
  }
}

TEST(AttentionSizes, EndingsNeed128Throughout) {
  EXPECT_TRUE(kHopperNeeds.takes_ending(with_sizes(128)));
  EXPECT_FALSE(kHopperNeeds.takes_ending(with_sizes(128, 64)));
  EXPECT_FALSE(kHopperNeeds.takes_ending(with_sizes(256, 128)));
}

}  // namespace
}  // namespace stoker::kernels
