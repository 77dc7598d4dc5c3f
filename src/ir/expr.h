#pragma once

#include <concepts>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

// The vocabulary that models and optimizer rules are written in. Each function checks its shapes,
// throws InputError when they do not fit, and adds a node to its operands' graph.
namespace stoker::ir {

// A matrix in a graph: most have a row for each token and a column for each channel. Arithmetic
// broadcasts a single row to all rows, and each column of a narrower operand to a group of
// neighbouring columns, so (tokens, heads) scales the heads of (tokens, heads * head_size).
struct Expr {
  Graph* graph = nullptr;
  Id id = -1;

  explicit operator bool() const { return graph != nullptr; }
  const Node& node() const;  // throws InputError if it was never set
  Shape shape() const { return node().shape; }
  int64_t cols() const { return shape().cols; }
  Expr in(size_t operand) const { return {graph, node().in.at(operand)}; }
};

Graph& graph_of(const Expr& x);

// An Expr, or a number that is written into the generated code.
struct Operand {
  Operand(Expr value) : expr(value), is_int(value.node().is_int) {}
  Operand(double value) : number(value) {}
  template <std::integral Integer>
  Operand(Integer value)
      : number(static_cast<double>(value)), integer(static_cast<int64_t>(value)), is_int(true) {}

  Expr expr;
  double number = 0;
  int64_t integer = 0;
  bool is_int = false;
};

inline Expr make(Graph& graph, Node node) { return {&graph, graph.add(std::move(node))}; }

// Any scalar op. Integers that meet a float become floats.
Expr apply(Op op, const std::vector<Operand>& operands);

Expr constant(Graph& graph, double value);
// A number that can change from run to run without compiling anything.
Expr setting(Graph& graph, double value);
// A row of fixed numbers.
Expr table(Graph& graph, std::span<const float> values);
Expr position(Graph& graph);               // integers, (tokens, 1)
Expr column(Graph& graph, int64_t count);  // integers, (1, count)

inline Expr operator+(Operand x, Operand y) { return apply(Op::add, {x, y}); }
inline Expr operator-(Operand x, Operand y) { return apply(Op::sub, {x, y}); }
inline Expr operator*(Operand x, Operand y) { return apply(Op::mul, {x, y}); }
inline Expr operator/(Operand x, Operand y) { return apply(Op::div, {x, y}); }
inline Expr operator-(Expr x) { return x * -1; }
inline Expr operator<(Operand x, Operand y) { return apply(Op::less, {x, y}); }
inline Expr operator>(Operand x, Operand y) { return apply(Op::less, {y, x}); }
inline Expr operator^(Operand x, Operand y) { return apply(Op::bit_xor, {x, y}); }
inline Expr operator&(Operand x, Operand y) { return apply(Op::bit_and, {x, y}); }
inline Expr operator>>(Operand x, Operand y) { return apply(Op::shift_right, {x, y}); }
inline Expr operator%(Operand x, Operand y) { return apply(Op::mod, {x, y}); }
inline Expr equal(Operand x, Operand y) { return apply(Op::equal, {x, y}); }
inline Expr maximum(Operand x, Operand y) { return apply(Op::max, {x, y}); }
inline Expr minimum(Operand x, Operand y) { return apply(Op::min, {x, y}); }
inline Expr where(Expr holds, Operand x, Operand y) { return apply(Op::select, {holds, x, y}); }
inline Expr square(Expr x) { return apply(Op::square, {x}); }
inline Expr abs(Expr x) { return apply(Op::abs, {x}); }
inline Expr exp2(Expr x) { return apply(Op::exp2, {x}); }
inline Expr expm1(Expr x) { return apply(Op::expm1, {x}); }
inline Expr log(Expr x) { return apply(Op::log, {x}); }
inline Expr tanh(Expr x) { return apply(Op::tanh, {x}); }
inline Expr sigmoid(Expr x) { return apply(Op::sigmoid, {x}); }
inline Expr erf(Expr x) { return apply(Op::erf, {x}); }
inline Expr sqrt(Expr x) { return apply(Op::sqrt, {x}); }
inline Expr rsqrt(Expr x) { return apply(Op::rsqrt, {x}); }
inline Expr sin(Expr x) { return apply(Op::sin, {x}); }
inline Expr cos(Expr x) { return apply(Op::cos, {x}); }
inline Expr floor(Expr x) { return apply(Op::floor, {x}); }
inline Expr rounded(Expr x) { return apply(Op::round, {x}); }
inline Expr detach(Expr x) { return apply(Op::detach, {x}); }
inline Expr sign(Expr x) { return (x > 0) - (x < 0); }
Expr exp(Expr x);
Expr as_float(Expr x);
Expr broadcast(Expr x, Shape shape);

// Over each `group` neighbouring columns, or with 0 over the whole row.
Expr sum(Expr x, int64_t group = 0);
Expr mean(Expr x, int64_t group = 0);
Expr largest(Expr x, int64_t group = 0);
// Each column's sum over all the rows.
Expr total(Expr x);

// x side by side with itself, up to `cols` columns.
Expr tile(Expr x, int64_t cols);
// In each group of columns, column c takes the value of column (c + by) % group.
Expr roll(Expr x, int64_t group, int64_t by);
Expr slice(Expr x, int64_t first, int64_t cols);
Expr pad(Expr x, int64_t first, int64_t cols);
Expr concat(const std::vector<Expr>& parts);

// These work along each sequence. `shift` gives the row `by` tokens earlier, or zeros.
Expr shift(Expr x, int64_t by = 1);
Expr running_sum(Expr x);
Expr running_max(Expr x);  // passes no gradient

// SplitMix64's finaliser: each bit of the integer x changes about half of the result's.
Expr scrambled(Expr x);

// (tokens, cols) numbers from 0 to 1, which follow from each token's seed and position. Each call
// gives others.
Expr uniform(Expr seeds, int64_t cols);

// Looks for the longest run of ids, up to `longest`, that ends at each token and also ended earlier
// in its sequence. Of equally long ones the latest counts. Both results are 0 if there is none.
struct Match {
  Expr length;
  Expr next;  // the id that followed the earlier run
};
Match longest_match(Expr ids, int64_t longest);

// x as an integer from 0 to count - 1.
Expr as_index(Expr x, int64_t count);
// The table's row for each token. Row numbers outside it are clamped.
Expr gather(Expr table, Expr rows);

// x * weight^T, for a weight of (outputs, inputs). `name` is for its FP8 scales.
Expr matmul(Expr x, Expr weight, const std::string& name);

// Causal. Query i sees keys i - window ... i, and none before position first_keys[i] if that is
// given, or before an earlier query's. k and v may have fewer heads than q. `head_size` is that of
// v and of the result. q and k may have narrower heads, and scores are scaled by 1 / sqrt(theirs).
Expr attention(Expr q, Expr k, Expr v, int64_t head_size, int64_t window, Expr first_keys = {});

// Each target as a loss kernel reads it: below `vocab`, and -1 if it is negative.
Expr as_targets(Expr targets, int64_t vocab);

// Each token's cross-entropy over the first `vocab` of the logits x * weight^T, which first become
// cap * tanh(logits / cap) unless the cap is 0. A negative target gives 0.
Expr head_loss(Expr x, Expr weight, Expr targets, int64_t vocab, double cap);

// Names the nodes made while it lives, for `plan` and profiles. The outermost label counts.
class Label {
 public:
  Label(Graph& graph, const std::string& label) : graph_(&graph), before_(graph.origin.label) {
    if (before_.empty()) graph.origin.label = label;
  }
  Label(const Expr& near, const std::string& label) : Label(graph_of(near), label) {}
  Label(const Label&) = delete;
  Label& operator=(const Label&) = delete;
  ~Label() { graph_->origin.label = before_; }

 private:
  Graph* graph_;
  std::string before_;
};

}  // namespace stoker::ir
