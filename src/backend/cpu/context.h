#pragma once

#include <algorithm>

#include "backend/cpu/matrix.h"
#include "backend/cpu/team.h"
#include "backend/cpu/vector_math.h"
#include "compile/memory_plan.h"
#include "core/arithmetic.h"

namespace stoker::cpu {

// Scratch memory of which each thread has its own.
struct ThreadScratch {
  Matrix all;
  int64_t rows = 0;

  Matrix mine() const { return all.row_range(Team::thread() * rows, rows); }
};

// All that a kernel has: its operands, scratch memory and threads.
//
// A kernel touches memory only inside the for_each calls. That lets a rehearsal, in which they do
// nothing, find how much scratch memory it takes. Work is divided by shape alone, so results do
// not depend on the number of threads.
class Context {
 public:
  static constexpr int64_t kRowsPerTask = 32;
  static constexpr int64_t kElementsPerTask = 32768;

  // A rehearsal.
  explicit Context(int threads) : threads_(threads) {}
  Context(int threads, Team& team, const Bindings& bindings, std::byte* workspace)
      : threads_(threads), team_(&team), bindings_(&bindings), workspace_(workspace) {}

  Matrix operator()(Value value) const {
    return {address<float>(value), value.rows, value.cols, value.pitch()};
  }
  Tensor tensor(Value value) const { return bindings_ != nullptr ? (*bindings_)(value) : Tensor{}; }
  Fp8Output tensors(const Fp8Values& values) const {
    return bindings_ != nullptr ? (*bindings_)(values) : Fp8Output{};
  }

  template <typename T>
  T* address(Value value) const {
    return bindings_ != nullptr ? (*bindings_)(value).as<T>() : nullptr;
  }

  template <typename T>
  T* scratch_array(int64_t count) {
    std::byte* start = workspace_ != nullptr ? workspace_ + scratch_bytes_ : nullptr;
    scratch_bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    return reinterpret_cast<T*>(start);
  }
  Matrix scratch(int64_t rows, int64_t cols) {
    return {scratch_array<float>(rows * cols), rows, cols, cols};
  }
  ThreadScratch thread_scratch(int64_t rows, int64_t cols) {
    return {scratch(threads_ * rows, cols), rows};
  }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // body(task)
  template <typename Body>
  void for_each_task(int64_t count, const Body& body) const {
    if (team_ == nullptr) return;
    team_->share(count, [&](int64_t task) { vectorized([&] { body(task); }); });
  }

  // body(first, count), for pieces of at most `piece` that cover 0 ... size - 1
  template <typename Body>
  void for_each_range(int64_t size, int64_t piece, const Body& body) const {
    for_each_task(ceil_div(size, piece),
                  [&](int64_t task) { body(task * piece, std::min(piece, size - task * piece)); });
  }

  // body(row). One thread takes each run of kRowsPerTask rows, in order.
  template <typename Body>
  void for_each_row(int64_t rows, const Body& body) const {
    for_each_range(rows, kRowsPerTask, [&](int64_t first, int64_t count) {
      for (int64_t row = first; row < first + count; ++row) body(row);
    });
  }

 private:
  static constexpr int64_t kCacheLine = 64;

  int threads_;
  Team* team_ = nullptr;
  const Bindings* bindings_ = nullptr;
  std::byte* workspace_ = nullptr;
  int64_t scratch_bytes_ = 0;
};

}  // namespace stoker::cpu
