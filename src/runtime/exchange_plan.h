#pragma once

#include <vector>

#include "backend/collective.h"
#include "compile/graph.h"
#include "model/parameters.h"

// What ranks exchange in a step, and when. Every rank works out the same plan.
namespace stoker {

// Elements of the flat parameter regions.
struct Span {
  int64_t first = 0;
  int64_t size = 0;
  int32_t owner = kEveryRank;
};

// Gradients that are complete once the last pass has run the nodes before `end_node`.
struct Bucket {
  size_t end_node = 0;
  std::vector<Span> spans;

  int64_t size() const;
};

struct ExchangePlan {
  // Under ZeRO-1, rank r updates the elements from cuts[r] up to cuts[r + 1]. Otherwise empty.
  std::vector<int64_t> cuts;
  std::vector<Bucket> buckets;  // in order; the last ends with the pass

  bool is_sharded() const { return !cuts.empty(); }

  // Those elements, split by owner.
  std::vector<Span> spans_of(int64_t first, int64_t size) const;
};

ExchangePlan plan_exchange(const Graph& pass, const Parameters& parameters,
                           std::vector<int64_t> cuts);

}  // namespace stoker
