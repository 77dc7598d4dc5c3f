#include "data/mixture.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/scratch_folder.h"
#include "data/loader.h"

namespace stoker {
namespace {

TEST(RowDealer, EachStageHasItsSharesAndNoSourceSkipsOrRepeatsARow) {
  const std::vector<Stage> stages = {
      {0, {0.7, 0, 0.299, 0.001}}, {39'999, {0.2, 0.5, 0.3, 0}}, {80'000, {0, 0, 1, 0}}};
  const RowDealer dealer(stages, 4);
  std::vector<int64_t> next(4);
  int64_t row = 0;
  for (const Stage& stage : stages) {
    std::vector<double> taken(4);
    for (int dealt = 1; dealt <= 10'000; ++dealt) {
      const auto [source, number] = dealer.deal(row++);
      ASSERT_EQ(number, next[source]++);
      ASSERT_GT(stage.shares[source], 0);
      ASSERT_NEAR(++taken[source], stage.shares[source] * dealt, 2);
    }
  }
  EXPECT_EQ(dealer.counts(row), next);
  EXPECT_EQ(RowDealer({{0, {0.25, 0.75}}}, 4).counts(int64_t{1} << 60)[0], int64_t{1} << 58);
}

TEST(Mixture, RowsComeWholeFromEachSourceAtItsShare) {
  const ScratchFolder folder;
  for (const auto& [name, first, count] : {std::tuple("a", 0, 40), {"b", 1000, 400}}) {
    make_folder(folder / name);
    ShardWriter writer(folder / name + "/train", 2000, 33);
    for (int32_t id = first; id < first + count; ++id) writer.write({&id, 1});
    writer.commit();
  }
  const Dataset data = Dataset::open(folder / "b:1," + (folder / "a:3"));
  const Loader loader(data.train, 4, RowOrder::shuffled, 5);
  std::vector<int32_t> inputs(1600), targets(1600), seen(2000);
  loader.read_batch(0, inputs, targets);
  for (const int32_t id : targets) ++seen[id];
  for (int32_t id = 0; id < 2000; ++id) {
    ASSERT_EQ(seen[id], id < 40 ? 30 : id >= 1000 && id < 1400 ? 1 : 0) << id;
  }
  std::vector<int32_t> row(5);
  Loader(data.train, 4, RowOrder::shuffled, 5).read_row(399, row);
  EXPECT_EQ(row.back(), targets.back());
  EXPECT_EQ(data.hash, Dataset::open(folder / "a:75%," + (folder / "b:0.25")).hash);
  EXPECT_NE(data.hash, Dataset::open(folder / "a:1," + (folder / "b:3")).hash);
}

}  // namespace
}  // namespace stoker
