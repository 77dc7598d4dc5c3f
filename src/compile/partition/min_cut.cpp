#include "compile/partition/min_cut.h"

#include <algorithm>

namespace stoker::partitioning {
namespace {

constexpr int64_t kEndless = int64_t{1} << 60;
constexpr int32_t kSource = 0, kSink = 1, kNoWay = -1;

constexpr int32_t entry_of(int32_t vertex) { return 2 + 2 * vertex; }
constexpr int32_t exit_of(int32_t vertex) { return 3 + 2 * vertex; }

}  // namespace

int32_t MinCut::add_vertex(int64_t cost) {
  const auto vertex = static_cast<int32_t>(leaving_.size() / 2 - 1);
  leaving_.resize(leaving_.size() + 2);
  add_edge(entry_of(vertex), exit_of(vertex), cost);
  return vertex;
}

void MinCut::connect(int32_t from, int32_t to) { add_edge(exit_of(from), entry_of(to), kEndless); }
void MinCut::mark_start(int32_t vertex) { add_edge(kSource, entry_of(vertex), kEndless); }
void MinCut::mark_end(int32_t vertex) { add_edge(exit_of(vertex), kSink, kEndless); }

void MinCut::add_edge(int32_t from, int32_t to, int64_t room) {
  leaving_[from].push_back(static_cast<int32_t>(edges_.size()));
  leaving_[to].push_back(static_cast<int32_t>(edges_.size() + 1));
  edges_.insert(edges_.end(), {{to, room}, {from, 0}});
}

// For each point, the first edge of a shortest way to the sink that has room.
std::vector<int32_t> MinCut::ways_to_sink() const {
  std::vector<int32_t> ways(leaving_.size(), kNoWay), reached{kSink};
  for (size_t next = 0; next < reached.size(); ++next) {
    for (const int32_t reverse : leaving_[reached[next]]) {
      const int32_t from = edges_[reverse].to;
      if (edges_[reverse ^ 1].room == 0 || from == kSink || ways[from] != kNoWay) continue;
      ways[from] = reverse ^ 1;
      reached.push_back(from);
    }
  }
  return ways;
}

std::vector<bool> MinCut::solve() {
  std::vector<int32_t> ways = ways_to_sink();
  for (; ways[kSource] != kNoWay; ways = ways_to_sink()) {
    int64_t flow = kEndless;
    for (int32_t at = kSource; at != kSink; at = edges_[ways[at]].to) {
      flow = std::min(flow, edges_[ways[at]].room);
    }
    for (int32_t at = kSource; at != kSink; at = edges_[ways[at]].to) {
      edges_[ways[at]].room -= flow;
      edges_[ways[at] ^ 1].room += flow;
    }
  }
  std::vector<bool> is_cut(leaving_.size() / 2 - 1);
  for (int32_t vertex = 0; vertex < std::ssize(is_cut); ++vertex) {
    is_cut[vertex] = ways[entry_of(vertex)] == kNoWay && ways[exit_of(vertex)] != kNoWay;
  }
  return is_cut;
}

}  // namespace stoker::partitioning
