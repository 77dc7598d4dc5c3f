#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "ir/op.h"

namespace stoker {

enum class Phase : uint8_t { forward, recompute, backward, update };

namespace ir {

using Id = int32_t;

// A row for each token of a pass. How many that is, a graph leaves open.
inline constexpr int64_t kTokens = -1;

struct Shape {
  int64_t rows = 1;
  int64_t cols = 1;

  auto operator<=>(const Shape&) const = default;

  bool broadcasts_to(const Shape& other) const {
    return (rows == 1 || rows == other.rows) && other.cols % cols == 0;
  }
};

std::string to_string(const Shape& shape);

// Where a node came from. It does not change what the node computes.
struct Origin {
  Phase phase = Phase::forward;
  int32_t layer = -1;  // -1 outside the layers
  std::string label;   // such as "up" or "norm"; the same in every layer
  std::string remark;  // for `plan`: why a matmul is not in FP8
};

struct Node {
  Op op = Op::constant;
  std::vector<Id> in;
  Shape shape;
  int64_t a = 0;
  int64_t b = 0;
  double number = 0;
  bool is_int = false;
  Origin origin;
  // A parameter's or an input's name. For a matmul and its gradients, one that no other has.
  std::string name;
  // Of a matmul or a head's loss.
  bool in_fp8 = false;
  bool has_tiny_terms = false;  // many meet a large one, so a short accumulator would drop them
};

// Immutable matrices, each made by one op from earlier ones. Equal nodes exist once.
class Graph {
 public:
  // Gives it the current origin, after simplifying it.
  Id add(Node node);

  const Node& operator[](Id id) const { return nodes_[id]; }
  Id size() const { return static_cast<Id>(nodes_.size()); }

  // Which nodes the roots depend on.
  std::vector<bool> live() const;
  // For each node, the live nodes that read it, in order and once each.
  std::vector<std::vector<Id>> users() const;

  // A number for a node's `b` that keeps it apart from its equals.
  int64_t serial() { return ++serials_; }

  // One with no nodes yet, for a pass to fill.
  Graph successor() const;

  Origin origin;
  std::vector<Id> roots;
  std::vector<float> tables;

 private:
  using Key = std::tuple<Op, std::vector<Id>, Shape, int64_t, int64_t, uint64_t, bool>;

  std::vector<Node> nodes_;
  std::map<Key, Id> ids_;
  int64_t serials_ = 0;
};

// Which nodes cost nothing to have at any time: they follow from positions, ids and weights by
// arithmetic alone.
std::vector<bool> free_nodes(const Graph& graph);

// A line for each live node.
std::string to_string(const Graph& graph);

}  // namespace ir
}  // namespace stoker
