#pragma once

#include "ir/graph.h"

namespace stoker::partitioning {

// How far scheduling has come: which nodes are in memory, and which are still wanted.
class Progress {
 public:
  explicit Progress(const ir::Graph& graph);

  // Also marks the slices and concats that this completes.
  void mark_stored(ir::Id id);

  // Whether something still to be scheduled will compute it.
  bool is_wanted(ir::Id id) const { return waiting_[id] > 0 && !stored[id]; }

  // Whether one of its users can only read it from memory.
  bool must_be_stored(ir::Id id) const;

  const ir::Graph& graph;
  const std::vector<std::vector<ir::Id>> users;
  const std::vector<bool> is_free;
  // The last heavy op or barrier that each node has to wait for.
  std::vector<ir::Id> epoch;
  std::vector<bool> stored;

 private:
  void release_operands(ir::Id id);

  std::vector<int32_t> waiting_;  // users that will still read it
};

}  // namespace stoker::partitioning
