#pragma once

#include <span>

#include "backend/cpu/context.h"
#include "backend/cpu/scalar_ops.h"

namespace stoker::cpu {

// Runs a body on a few rows at a time, so that what passes between its steps stays in the cache.
class Interpreter {
 public:
  Interpreter(Context& cpu, const Body& body);

  // Within a task. `first` is a multiple of Context::kRowsPerTask, and each product holds all the
  // body's rows.
  void run(int64_t first, int64_t count, std::span<const Matrix> products) const;

  // After every row has run.
  void finish(const Context& cpu) const;

  // Both of those, in tasks of its own.
  void run_all(const Context& cpu, std::span<const Matrix> products = {}) const;

 private:
  // A step, or with `spreads` an earlier instruction's values laid out by this one's map.
  struct Instruction {
    Step step;
    bool spreads = false;
    int64_t offset = 0;  // of its rows in a thread's scratch memory
    Rows place;          // if present, the sink that it is computed into
  };

  struct BoundSource {
    Tensor value;
    const float* scale;
    const int32_t* index;
    bool is_overwritten;
  };

  struct BoundSink {
    int32_t instruction;
    Tensor to;
    Fp8Output fp8;
    const int32_t *order, *keys, *index;
    Matrix partial;  // each task's totals or largest magnitude, or every row of a scatter
  };

  struct Span {
    int64_t first, count;
  };

  int32_t laid_out(int32_t instruction, const ColumnMap& map);
  int64_t assign_memory();
  Rows execute(const Instruction& instruction, std::span<const Rows> done, Rows own, Span rows,
               std::span<const Matrix> products) const;
  Rows load(const Step& step, Rows own, Span rows) const;
  void drain(const Sink& sink, const BoundSink& bound, Rows values, Span rows) const;

  const Body& body_;
  const int32_t* picks_;
  int64_t block_rows_;
  std::vector<Instruction> instructions_;
  std::vector<BoundSource> sources_;
  std::vector<BoundSink> sinks_;
  ThreadScratch scratch_;
};

}  // namespace stoker::cpu
