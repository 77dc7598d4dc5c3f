#include "runtime/exchange_plan.h"

#include <algorithm>
#include <map>

namespace stoker {
namespace {

// A bucket should be large enough to keep a link busy, and leave most of the pass to hide behind.
constexpr int64_t kAmpleBucket = int64_t{8} << 20;  // elements
constexpr int64_t kBucketsOfSmallModel = 8;

// For each parameter, the node after the last that adds to its gradient.
std::vector<size_t> end_nodes(const Graph& pass, const Parameters& parameters) {
  const std::span<const Parameter> list = parameters.dense();
  const int64_t dense_size = parameters.dense_size();
  std::vector<size_t> ends(list.size(), 1);
  for (size_t node = 0; node < pass.nodes.size(); ++node) {
    KernelOp op = pass.nodes[node].op;
    Operands operands = operands_of(op);
    operands.updates.insert(operands.updates.end(), operands.writes.begin(), operands.writes.end());
    for (const Value* value : operands.updates) {
      if (!value->is_in(Region::gradients) || value->offset >= dense_size) continue;
      auto at = std::ranges::upper_bound(list, value->offset, {}, &Parameter::offset) - 1;
      for (; at != list.end() && at->offset < value->offset + value->size(); ++at) {
        ends[at - list.begin()] = node + 1;
      }
    }
  }
  return ends;
}

void join_neighbours(std::vector<Span>& spans) {
  std::ranges::sort(spans, {}, &Span::first);
  std::vector<Span> joined;
  for (const Span& span : spans) {
    if (!joined.empty() && joined.back().owner == span.owner &&
        joined.back().first + joined.back().size == span.first) {
      joined.back().size += span.size;
    } else {
      joined.push_back(span);
    }
  }
  spans = std::move(joined);
}

}  // namespace

int64_t Bucket::size() const {
  int64_t total = 0;
  for (const Span& span : spans) total += span.size;
  return total;
}

std::vector<Span> ExchangePlan::spans_of(int64_t first, int64_t size) const {
  if (!is_sharded()) return {{first, size, kEveryRank}};
  std::vector<Span> spans;
  for (int32_t rank = 0; rank + 1 < std::ssize(cuts); ++rank) {
    const int64_t from = std::max(first, cuts[rank]);
    const int64_t to = std::min(first + size, cuts[rank + 1]);
    if (from < to) spans.push_back({from, to - from, rank});
  }
  return spans;
}

ExchangePlan plan_exchange(const Graph& pass, const Parameters& parameters,
                           std::vector<int64_t> cuts) {
  ExchangePlan plan{std::move(cuts)};
  const std::span<const Parameter> list = parameters.dense();
  const std::vector<size_t> ends = end_nodes(pass, parameters);
  std::map<size_t, std::vector<Span>> by_end_node;
  for (size_t i = 0; i < list.size(); ++i) {
    const int64_t end = parameters.padded_end(list[i]);
    for (const Span& span : plan.spans_of(list[i].offset, end - list[i].offset)) {
      by_end_node[ends[i]].push_back(span);
    }
  }

  const int64_t ample = std::min(kAmpleBucket, parameters.dense_size() / kBucketsOfSmallModel);
  for (const auto& [end_node, spans] : by_end_node) {
    // Nothing hides the last bucket, so it takes only what cannot go sooner.
    const bool is_last = end_node == by_end_node.rbegin()->first;
    if (plan.buckets.empty() || is_last || plan.buckets.back().size() >= ample) {
      plan.buckets.emplace_back();
    }
    Bucket& bucket = plan.buckets.back();
    bucket.end_node = is_last ? pass.nodes.size() : end_node;
    bucket.spans.insert(bucket.spans.end(), spans.begin(), spans.end());
  }
  for (Bucket& bucket : plan.buckets) join_neighbours(bucket.spans);
  return plan;
}

}  // namespace stoker
