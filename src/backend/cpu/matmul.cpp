#include "backend/cpu/blas.h"
#include "backend/cpu/formats.h"
#include "backend/cpu/interpreter.h"
#include "backend/cpu/kernels.h"

namespace stoker::cpu {
namespace {

// The piece of a product that one call to BLAS makes.
struct Tile {
  int64_t rows, cols;
};

// BLAS copies both operands of each call, so larger tiles waste less, and smaller ones keep more
// threads busy.
Tile choose_tile(int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kLargestArea = int64_t{512} * 512;
  constexpr int64_t kWantedTasks = 8;
  constexpr int64_t kShortestSide = 64;
  constexpr int64_t kLeastWork = int64_t{1} << 17;
  Tile tile{m, n};
  while (true) {
    const int64_t area = tile.rows * tile.cols;
    const bool few = ceil_div(m, tile.rows) * ceil_div(n, tile.cols) < kWantedTasks;
    int64_t& side = 2 * tile.rows > tile.cols ? tile.rows : tile.cols;
    if (side <= kShortestSide || !(area > kLargestArea || (few && area * k > kLeastWork))) break;
    side = round_up(ceil_div(side, 2), Context::kRowsPerTask);
  }
  return tile;
}

}  // namespace

void run(Context& cpu, const op::Matmul& op) {
  const int64_t m = op.m(), n = op.n();
  const Matrix a = widen(cpu, op.a, op.a_scale);
  std::vector<Matrix> b, products;
  for (const Value& operand : {op.b, op.second_b}) {
    if (!operand) continue;
    b.push_back(widen(cpu, operand, op.b_scale));
    products.push_back(op.body ? cpu.scratch(m, n) : result_of(cpu, op.out));
  }
  const Interpreter body(cpu, op.body);
  const Tile tile = choose_tile(m, n, op.k());
  const int64_t across = ceil_div(n, tile.cols);
  const bool finishes_in_cache = op.body && across == 1;

  cpu.for_each_task(ceil_div(m, tile.rows) * across, [&](int64_t task) {
    const int64_t row = task / across * tile.rows, rows = std::min(tile.rows, m - row);
    const int64_t col = task % across * tile.cols, cols = std::min(tile.cols, n - col);
    for (size_t i = 0; i < b.size(); ++i) {
      multiply(op.layout, op.transposes_a() ? a.col_range(row, rows) : a.row_range(row, rows),
               op.transposes_b() ? b[i].row_range(col, cols) : b[i].col_range(col, cols),
               products[i].block(row, rows, col, cols), op.accumulate ? 1 : 0);
    }
    if (finishes_in_cache) body.run(row, rows, products);
  });
  if (!op.body) return put_in_place(cpu, products[0], op.out);
  finishes_in_cache ? body.finish(cpu) : body.run_all(cpu, products);
}

}  // namespace stoker::cpu
