#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/value.h"
#include "ir/op.h"

namespace stoker {

// Which of a step's `period / group` values belongs to each column of its body.
struct ColumnMap {
  int64_t period = 1;
  int64_t group = 1;
  // Present only on the way to a leaf, which is read at the rolled column. Then `group` is 1.
  int64_t roll_group = 0;
  int64_t roll_by = 0;

  auto operator<=>(const ColumnMap&) const = default;

  int64_t width() const { return period / group; }
  int64_t rolled(int64_t column) const {
    if (roll_group == 0) return column;
    return column - column % roll_group + (column + roll_by) % roll_group;
  }
  int64_t operator()(int64_t column) const { return rolled(column) % period / group; }
};

// A matrix that a body reads. What lies outside it, after a shift or padding, reads as zero.
struct Source {
  Value value;
  Value scale;        // of an FP8 value
  Value index;        // i32: the row to read for each of the body's rows
  int64_t shift = 0;  // rows earlier in the sequence
  bool is_padded = false;
  int64_t first = 0;  // the padding's columns before it

  bool operator==(const Source&) const = default;
};

// One value for each element of a body, from the steps before it.
struct Step {
  // A scalar op, a reduction or a leaf. `input` reads source number `integer`, and `matmul` is that
  // product of the heavy op which holds the body.
  ir::Op op = ir::Op::constant;
  std::vector<int32_t> in;
  ColumnMap map;
  bool by_row = false;  // it differs from row to row
  bool is_int = false;
  int64_t integer = 0;
  double number = 0;

  bool is_uniform() const { return !by_row && map.width() == 1; }
};

// What becomes of a step.
struct Sink {
  enum class Kind : uint8_t {
    store,
    store_transposed,
    add,      // to += step
    cast,     // to FP8
    total,    // to += each column's sum, or with one column the sum of everything
    scatter,  // to[index[row]] += step
  };

  Kind kind = Kind::store;
  int32_t step = 0;
  Value to;
  Fp8Values fp8;
  Value order, keys;        // for a scatter: the rows sorted by their index, and those indices
  bool overwrites = false;  // a scatter sets the rows that it reaches, which may then be bf16
  Value index;              // for a store: the row to write for each of the body's rows
};

// The work of one generated kernel, or of one heavy op's epilogue: scalar arithmetic on each
// element of a (rows, cols) matrix, and sums over groups of one size. It is what every emitter
// takes.
struct Body {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t length = 1;     // of a sequence
  int64_t first_row = 0;  // within the pass
  std::vector<Source> sources;
  std::vector<Step> steps;
  std::vector<Sink> sinks;
  std::vector<std::string> labels;  // of what went into it
  // Optional, i32, in a kernel of its own: rows with a negative entry are skipped. Row 0 never is.
  Value picks;

  explicit operator bool() const { return !sinks.empty(); }

  // The columns that each of its reductions spans, or 0 if it has none.
  int64_t reduced_group() const;
  // For each step, how many reductions must come one after another before it is known.
  std::vector<int32_t> stages() const;
  const Sink* find(Sink::Kind kind) const;
  const Source& source_of(const Step& step) const { return sources.at(step.integer); }

  Operands operands();
};

}  // namespace stoker
