#pragma once

#include <functional>

#include "compile/partition/body_builder.h"
#include "compile/partition/progress.h"

namespace stoker::partitioning {

// What one kernel could do, given what is in memory now. It starts from a heavy op's products or
// from a node that is needed, and takes in whatever follows from the values that it holds anyway.
class Fusion {
 public:
  struct Choice {
    Body body;
    std::vector<ir::Id> results;  // one for each of the body's sinks
  };

  // Nodes that wait for a heavy op after `now` stay out.
  Fusion(const Progress& progress, Placement& placement, ir::Shape shape, ir::Id now,
         std::vector<ir::Id> products = {});

  // Starts from this node. Unless it is a reduction, it is one of the results.
  std::optional<BodyBuilder::Obstacle> include(ir::Id id);

  // Takes in what follows. Gives a node that kept some of that out, and that depends on nothing
  // from `before` on, so that storing it first would help.
  std::optional<ir::Id> grow(ir::Id before);

  // Whether something that it took in needs both of two products.
  bool joins_products() const;

  // The most work that `accepts` takes, storing whichever values cost the fewest bytes.
  std::optional<Choice> choose(const std::function<bool(const Body&)>& accepts) const;

 private:
  std::vector<ir::Id> members(size_t count, bool with_totals) const;
  std::vector<ir::Id> results_of(const std::vector<ir::Id>& members) const;
  int64_t cost_of_reading(ir::Id loaded) const;

  const Progress& progress_;
  const ir::Graph& graph_;
  Placement* placement_;
  ir::Shape shape_;
  ir::Id now_;
  std::vector<ir::Id> products_;
  BodyBuilder trial_;
  std::optional<ir::Id> needed_;
  std::vector<ir::Id> core_, loaded_;  // what it starts from
  std::vector<ir::Id> followers_;      // in order
};

}  // namespace stoker::partitioning
