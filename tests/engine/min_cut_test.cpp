#include "compile/partition/min_cut.h"

#include <gtest/gtest.h>

#include <array>

#include "core/random.h"

namespace stoker::testing {
namespace {

using partitioning::MinCut;

TEST(MinCut, TakesTheLastOfEquallyCheapVertices) {
  MinCut cut;
  for (const int64_t cost : {5, 2, 3, 2, 9}) {
    if (const int32_t vertex = cut.add_vertex(cost); vertex > 0) cut.connect(vertex - 1, vertex);
  }
  cut.mark_start(0);
  cut.mark_end(4);
  EXPECT_EQ(cut.solve(), (std::vector{false, false, false, true, false}));
}

// Sets of vertices are bits, and edges lead to higher vertices.
TEST(MinCut, IsAsCheapAsAnySetThatBlocksEveryPath) {
  constexpr int kVertices = 8;
  Random random(3);
  const auto few = [&] { return random.next() & random.next() & ((1U << kVertices) - 1); };
  for (int trial = 0; trial < 300; ++trial) {
    MinCut cut;
    const uint64_t starts = few(), ends = few();
    std::array<uint64_t, kVertices> before{};
    std::array<int64_t, kVertices> costs{};
    for (int v = 0; v < kVertices; ++v) {
      cut.add_vertex(costs[v] = 1 + random.below(9));
      before[v] = few() & ((1U << v) - 1);
      for (int u = 0; u < v; ++u) {
        if ((before[v] >> u & 1) != 0) cut.connect(u, v);
      }
      if ((starts >> v & 1) != 0) cut.mark_start(v);
      if ((ends >> v & 1) != 0) cut.mark_end(v);
    }
    const auto cost_of = [&](uint64_t set) {
      uint64_t reached = 0;
      int64_t cost = 0;
      for (int v = 0; v < kVertices; ++v) {
        if ((set >> v & 1) != 0) {
          cost += costs[v];
        } else if ((starts >> v & 1) != 0 || (before[v] & reached) != 0) {
          reached |= 1U << v;
        }
      }
      return (reached & ends) == 0 ? cost : INT64_MAX;
    };
    int64_t least = INT64_MAX;
    for (uint64_t set = 0; set < 1U << kVertices; ++set) least = std::min(least, cost_of(set));
    const std::vector<bool> solution = cut.solve();
    uint64_t chosen = 0;
    for (int v = 0; v < kVertices; ++v) chosen |= solution[v] ? 1U << v : 0;
    ASSERT_EQ(cost_of(chosen), least) << trial;
  }
}

}  // namespace
}  // namespace stoker::testing
