#pragma once

#include <cstdint>

namespace stoker::ir {

// Everything that a model can compute. `a` and `b` are the node's two attributes.
enum class Op : uint8_t {
  // Leaves.
  constant,   // `number`, or `a` if it is an integer; it is written into generated code
  setting,    // `number`, passed to kernels as an argument, so changing it compiles nothing
  parameter,  // from element `a` of the flat parameters; frozen if `b`
  table,      // from element `a` of Graph::tables
  input,      // number `a` of what the caller binds
  position,   // of each token in its sequence
  column,     // 0, 1, 2 and so on

  // Scalar ops. A single row stands for every row, and each column of a narrower operand for a
  // group of neighbouring columns.
  add,
  sub,
  mul,
  div,
  max,
  min,
  less,   // 1 or 0
  equal,  // likewise
  select,
  square,
  abs,
  exp2,
  expm1,
  log,
  tanh,
  sigmoid,
  erf,
  sqrt,
  rsqrt,
  sin,
  cos,
  floor,
  bit_xor,  // integers have 64 bits, and wrap around
  bit_and,
  shift_right,  // fills with zeros
  mod,          // has the divisor's sign
  to_float,
  index,   // to an integer, clamped to 0 ... a - 1
  round,   // to the type that activations are stored in
  detach,  // passes no gradient
  copy,    // its operand, broadcast to the node's shape

  // Across columns.
  row_sum,  // of each group of columns
  row_max,
  tile,   // the operand, repeated side by side
  roll,   // in each group of `a` columns, column c takes column (c + b) % a
  slice,  // from column `a`
  pad,    // zeros, with the operand from column `a`
  concat,

  // Across rows.
  shift,     // the row `a` tokens earlier in the sequence, or zeros
  scan_sum,  // along the sequence; backwards if `a`
  scan_max,
  scan_match,  // longest_match of up to `a` ids: its length << 32, plus the id that came next
  gather,      // (table, row numbers)
  scatter,     // (rows, row numbers): the sum of the rows that have each number
  total,       // the sum of each column, or of everything

  // Heavy ops.
  matmul,     // `a` is a MatmulLayout; a forward one uses the weight's rows from `b`
  attention,  // (q, k, v[, each token's first key]), with v's heads of `a` and a window of `b`
  head_loss,  // (x, weight, targets), with a vocabulary of `a` and a logit cap of `number`

  // Only the compiler makes these.
  attention_backward,  // (the forward operands, its result, its log sums, gradient[, row sums])
  cross_entropy,
  odds_loss,
  result,      // further result `a` of a heavy op
  quantize,    // to FP8, with the scale of site `a`
  transposed,  // stored with a row for each column
  barrier,     // its operand as stored, but not to be read before this point
  accumulate,  // adds to the gradients from element `a`
  output,      // stores into number `a` of what the caller binds
};

const char* name_of(Op op);

constexpr bool is_leaf(Op op) { return op <= Op::column; }
constexpr bool is_scalar(Op op) { return op >= Op::add && op <= Op::copy; }
constexpr bool is_reduction(Op op) { return op == Op::row_sum || op == Op::row_max; }
constexpr bool is_scan(Op op) { return op >= Op::scan_sum && op <= Op::scan_match; }

// These have a hand-written kernel, which takes its operands from memory.
constexpr bool is_heavy(Op op) { return is_scan(op) || (op >= Op::matmul && op <= Op::odds_loss); }

// A kernel ends in these, so only later kernels can read them.
constexpr bool is_sink(Op op) {
  return op == Op::scatter || op == Op::total || op == Op::quantize || op == Op::transposed ||
         op == Op::accumulate || op == Op::output;
}

}  // namespace stoker::ir
