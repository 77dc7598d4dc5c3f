#pragma once

#include <cstddef>
#include <variant>

#include "compile/body.h"
#include "core/kinds.h"

// The kernels of a schedule, as plain data. Activations are (tokens, channels) in the compute type:
// bf16 on a GPU, f32 on the CPU. An operand marked "optional" may be absent.
namespace stoker::op {

// A body in a kernel of its own.
struct Rows {
  static constexpr const char* kName = "rows";
  Body body;
  Operands operands() { return body.operands(); }
};

// a * b, which goes to `out` or through the body.
struct Matmul {
  static constexpr const char* kName = "matmul";
  MatmulLayout layout = MatmulLayout::nt;
  Value a, b;
  Value second_b;          // optional: the body also takes a * second_b
  Value a_scale, b_scale;  // of FP8 operands
  // Many tiny terms meet a large one, and FP8 tensor cores' short accumulator would drop them.
  bool has_tiny_terms = false;
  Value out;
  bool accumulate = false;  // out is f32, and is added to
  Body body;

  bool transposes_a() const { return stoker::transposes_a(layout); }
  bool transposes_b() const { return stoker::transposes_b(layout); }
  int64_t m() const { return transposes_a() ? a.cols : a.rows; }
  int64_t k() const { return transposes_a() ? a.rows : a.cols; }
  int64_t n() const { return transposes_b() ? b.rows : b.cols; }
  int64_t products() const { return second_b ? 2 : 1; }

  Operands operands() {
    Operands all{{&a, &b, &second_b, &a_scale, &b_scale}, {}, {}};
    (accumulate ? all.updates : all.writes).push_back(&out);
    return all.with(body.operands());
  }
};

// Causal attention with scores scaled by 1 / sqrt(heads.query_size()).
struct Attention {
  static constexpr const char* kName = "attention";
  Value q, k, v;
  HeadLayout heads;
  int64_t window = 0;  // query i sees keys i - window ... i
  Value first_keys;    // optional, i32: and none before this position
  Value out;
  Value log_sum_exp;  // (sequences * heads, length)
  // Optional, for sampling on the CPU: a row of keys and values for each position so far. The
  // operands are one sequence, which continues those and is appended as the last rows.
  Value cache;
  Fp8Values fp8;  // optional: a plain copy of `out` in e4m3
  Operands operands() {
    return Operands{{&q, &k, &v, &first_keys}, {&out, &log_sum_exp}, {&cache}}.with(fp8);
  }
};

struct AttentionBackward {
  static constexpr const char* kName = "attention_backward";
  Attention forward;
  Value d_out;
  Value out_dots;  // optional, f32 (heads, tokens): each head's sum of d_out * forward.out
  // For q, k and v: the gradient is stored, or it goes through a body.
  std::array<Value, 3> gradients;
  std::array<Body, 3> endings;
  Operands operands() {
    Operands all{{&forward.q, &forward.k, &forward.v, &forward.first_keys, &forward.out,
                  &forward.log_sum_exp, &d_out, &out_dots},
                 {},
                 {}};
    for (Value& gradient : gradients) all.writes.push_back(&gradient);
    for (Body& ending : endings) all.with(ending.operands());
    return all;
  }
};

// row_loss[r] = -log softmax(cap * tanh(logits[r, :vocab] / cap))[targets[r]]. A negative target
// gives no loss and no gradient. With a gradient_scale, `logits` becomes the gradient of
// gradient_scale * sum(row_loss), zero in the padding; with `fp8`, that goes there instead.
struct CrossEntropy {
  static constexpr const char* kName = "cross_entropy";
  Value logits, targets, row_loss;
  int64_t vocab = 0;
  float cap = 0;  // 0: none
  float gradient_scale = 0;
  Fp8Values fp8;
  Operands operands() {
    Operands all{{&targets}, {&row_loss}, {}};
    (gradient_scale != 0 && !fp8 ? all.updates : all.reads).push_back(&logits);
    return all.with(fp8);
  }
};

// CrossEntropy from each token's odds (core/kinds.h) times the cap's derivative, and from `sums`,
// the (pieces, tokens) sums of the odds alone. It changes only each row's target in `odds`, after
// which the logits' gradient is row_scales[r] * odds[r].
struct OddsLoss {
  static constexpr const char* kName = "odds_loss";
  Value odds, sums, target_scores, targets;
  Value row_loss, row_scales;
  float cap = 0;
  float gradient_scale = 0;
  Operands operands() {
    return {{&sums, &target_scores, &targets}, {&row_loss, &row_scales}, {&odds}};
  }
};

// order = the row numbers, stably sorted by their index, and keys = those indices. With them a
// scatter gives the same bits on every run.
struct Sort {
  static constexpr const char* kName = "sort";
  Value index, order, keys;
  int64_t limit = 0;  // above every index
  Operands operands() { return {{&index}, {&order, &keys}, {}}; }
};

// Gives each distinct one of the sorted `keys` a row of a sparse gradient. With `start` = first +
// pass * stride, a key that begins at place i has the slot start + i, and rows[slot] is that key.
// The other slots from `start` on, one for each key, get -1.
struct Slots {
  static constexpr const char* kName = "slots";
  Value keys, pass;  // i32
  Value slots, rows;
  int64_t first = 0, stride = 0;
  Operands operands() { return {{&keys, &pass}, {&slots}, {&rows}}; }
};

// Adds the slots of each row of a table into the first of them, in order, and gives the others -1.
// No row occurs twice in a segment.
struct MergeSlots {
  static constexpr const char* kName = "merge_slots";
  Value rows, values;
  int64_t segment = 0;  // slots
  int64_t limit = 0;    // above every row
  Operands operands() { return {{}, {}, {&rows, &values}}; }
};

// ir::Op::scan_match, from i32 to i64.
struct Match {
  static constexpr const char* kName = "match";
  Value ids, out;
  int64_t length = 0;  // of a sequence
  int64_t longest = 0;
  Operands operands() { return {{&ids}, {&out}, {}}; }
};

// Each column's running sum or maximum along each sequence.
struct Scan {
  static constexpr const char* kName = "scan";
  Value x, out;
  int64_t length = 0;
  bool takes_max = false;
  bool backwards = false;
  Operands operands() { return {{&x}, {&out}, {}}; }
};

// The FP8 copies of several weights, which are each too small to fill a card.
struct QuantizeGroup {
  static constexpr const char* kName = "quantize";
  static constexpr size_t kMostMembers = 32;
  struct Member {
    Value x;
    Fp8Values fp8;
  };
  std::vector<Member> members;
  Operands operands() {
    Operands all;
    for (Member& member : members) all.with({{&member.x}, {}, {}}).with(member.fp8);
    return all;
  }
};

// total += the sum of f32 x, or of its squares. The order of additions is fixed.
struct Sum {
  static constexpr const char* kName = "sum";
  Value x, total;
  bool squares = false;
  Operands operands() { return {{&x}, {}, {&total}}; }
};

struct Zero {
  static constexpr const char* kName = "zero";
  Value out;
  Operands operands() { return {{}, {&out}, {}}; }
};

// to = from * factor, for several matrices without gaps, each in f32 or bf16. `to` may be `from`.
struct Convert {
  static constexpr const char* kName = "convert";
  static constexpr size_t kMostMembers = 96;
  struct Member {
    Value from;  // absent: zeros
    Value to;
  };
  std::vector<Member> members;
  Value factor;  // optional, f32 (1, 1)
  Operands operands() {
    Operands all{{&factor}, {}, {}};
    for (Member& member : members) all.with({{&member.from}, {&member.to}, {}});
    return all;
  }
};

// The same stretch of each of the three parameter regions.
struct ParameterSlice {
  Value master, gradient;
  Value weights;  // absent on the CPU
  Operands operands() { return {{&gradient}, {&weights}, {&master}}; }
};

// Up to kMostMatrices matrices of one shape. docs/models.md has the mathematics.
struct Muon {
  static constexpr const char* kName = "muon";
  static constexpr size_t kMostMatrices = 64;
  struct Matrix {
    ParameterSlice slice;
    Value momentum;
    Value variance;  // one for each row when rows >= cols, else for each column
  };
  std::vector<Matrix> matrices;
  Value settings;
  MuonRule rule;
  Operands operands() {
    Operands all{{&settings}, {}, {}};
    for (Matrix& matrix : matrices) {
      all.with(matrix.slice.operands()).with({{}, {}, {&matrix.momentum, &matrix.variance}});
    }
    return all;
  }
};

}  // namespace stoker::op

namespace stoker {

using KernelOp =
    std::variant<op::Rows, op::Matmul, op::Attention, op::AttentionBackward, op::CrossEntropy,
                 op::OddsLoss, op::Sort, op::Slots, op::MergeSlots, op::Match, op::Scan,
                 op::QuantizeGroup, op::Sum, op::Zero, op::Convert, op::Muon>;

const char* name_of(const KernelOp& op);

// The operands that are present.
Operands operands_of(KernelOp& op);

// The bodies that are present.
std::vector<Body*> bodies_of(KernelOp& op);

}  // namespace stoker
