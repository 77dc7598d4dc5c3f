#pragma once

#include <map>

#include "compile/partition/placement.h"

namespace stoker::partitioning {

// Writes nodes of a graph into one body, back to those that are in memory already.
class BodyBuilder {
 public:
  // What stopped a node: one that must be stored first, if there is such a one.
  struct Obstacle {
    ir::Id blocker = -1;
  };

  // `products` are the results of the heavy op that will hold the body.
  BodyBuilder(const ir::Graph& graph, const std::vector<bool>& stored, Placement& placement,
              ir::Shape shape, std::vector<ir::Id> products);

  // Computes it, or if it is a sink its operand. A failure leaves the body's sinks as they were.
  std::optional<Obstacle> compute(ir::Id id);
  // Also stores it, or does what the sink says. compute() must be able to.
  void finish(ir::Id id);

  // The nodes that are computed in their own shape, and those that are read from memory.
  const std::vector<ir::Id>& computed() const { return computed_; }
  const std::vector<ir::Id>& loaded() const { return loaded_; }

  Body body;

 private:
  struct Imported {
    int32_t step = -1;
    Obstacle obstacle;
  };

  ColumnMap natural_map(ir::Id id) const;
  Imported import(ir::Id id, ColumnMap map);
  Imported translate(ir::Id id, const ColumnMap& map);
  Imported translate_roll(const ir::Node& node, ir::Id id, ColumnMap map);
  Imported load(ir::Id id, const ColumnMap& map, const Source& source);
  Imported append(ir::Id id, Step step);
  void mention(const ir::Node& node);

  const ir::Graph& graph_;
  const std::vector<bool>& stored_;
  Placement* placement_;
  ir::Shape shape_;
  std::vector<ir::Id> products_, computed_, loaded_;
  ir::Id last_reduction_ = -1;
  std::map<std::pair<ir::Id, ColumnMap>, Imported> imported_;
};

}  // namespace stoker::partitioning
