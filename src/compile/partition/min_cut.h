#pragma once

#include <cstdint>
#include <vector>

namespace stoker::partitioning {

// Finds the cheapest set of vertices that lies on every path from a start to an end.
class MinCut {
 public:
  int32_t add_vertex(int64_t cost);
  void connect(int32_t from, int32_t to);
  void mark_start(int32_t vertex);
  void mark_end(int32_t vertex);

  // Whether each vertex is in the set. Of equally cheap sets it takes the one nearest the ends.
  std::vector<bool> solve();

 private:
  struct Edge {
    int32_t to;
    int64_t room;
  };

  void add_edge(int32_t from, int32_t to, int64_t room);
  std::vector<int32_t> ways_to_sink() const;

  // Point 0 is the source and 1 the sink. Each vertex is an edge between two more.
  std::vector<std::vector<int32_t>> leaving_{2};
  std::vector<Edge> edges_;  // each beside its reverse
};

}  // namespace stoker::partitioning
