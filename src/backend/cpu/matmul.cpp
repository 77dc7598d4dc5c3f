#include "backend/cpu/activations.h"
#include "backend/cpu/blas.h"
#include "backend/cpu/fp8.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/rotation.h"

namespace stoker::cpu {
namespace {

// The piece of a product that one call to BLAS makes.
struct Tile {
  int64_t rows, cols;
};

// BLAS copies both operands of each call, so larger tiles waste less, and smaller ones keep more
// threads busy.
Tile choose_tile(int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kLargestArea = int64_t{256} * 512;
  constexpr int64_t kWantedTasks = 8;
  constexpr int64_t kShortestSide = 64;
  constexpr int64_t kLeastWork = int64_t{1} << 17;
  Tile tile{m, n};
  while (true) {
    const int64_t area = tile.rows * tile.cols;
    const bool few = ceil_div(m, tile.rows) * ceil_div(n, tile.cols) < kWantedTasks;
    int64_t& side = 2 * tile.rows > tile.cols ? tile.rows : tile.cols;
    if (side <= kShortestSide || !(area > kLargestArea || (few && area * k > kLeastWork))) break;
    side = round_up(ceil_div(side, 2), 16);
  }
  return tile;
}

// Everything between the product and `out`, a row at a time.
class Epilogue {
 public:
  Epilogue(Context& cpu, const op::Matmul& op, int64_t m, int64_t n)
      : kind_(op.activation),
        bias_(cpu(op.bias)),
        saved_(widen(cpu, op.saved, op.saved_scale)),
        rotation_(cpu, op.rotation),
        tokens_(cpu.address<int32_t>(op.value_embedding.tokens)),
        table_(cpu(op.value_embedding.table)),
        gate_(cpu(op.value_embedding.gate)),
        residual_(cpu(op.residual)),
        out_(op.out || op.fp8 ? result_of(cpu, op.out, op.fp8) : cpu.scratch(m, n)),
        adds_to_out_(op.accumulate && has_stages()),
        result_(adds_to_out_ ? cpu.scratch(m, out_.cols) : out_),
        product_(cpu(op.preactivation)) {
    if (!product_) product_ = result_.cols == n ? result_ : cpu.scratch(m, n);
  }

  bool has_stages() const {
    return bias_ || kind_ != ActivationKind::none || rotation_ || table_ || residual_;
  }
  Matrix product() const { return product_; }
  Matrix out() const { return out_; }

  void apply(int64_t r) const {
    if (bias_) add(product_[r], bias_.data, product_.cols);
    if (saved_) {
      activate_backward(kind_, product_[r], saved_[r], result_[r], product_.cols);
    } else {
      activate(kind_, product_[r], result_[r], result_.cols);
    }
    if (rotation_) rotation_.forward(r, result_[r]);
    if (table_) add_value_embedding(tokens_, table_, gate_, result_, r);
    if (residual_) add(result_[r], residual_[r], residual_.cols);
    if (adds_to_out_) add(out_[r], result_[r], out_.cols);
  }

 private:
  ActivationKind kind_;
  Matrix bias_, saved_;
  Rotation rotation_;
  const int32_t* tokens_;
  Matrix table_, gate_, residual_, out_;
  bool adds_to_out_;
  Matrix result_, product_;
};

}  // namespace

Matrix run(Context& cpu, const op::Matmul& op) {
  const Matrix a = widen(cpu, op.a, op.a_scale), b = widen(cpu, op.b, op.b_scale);
  const int64_t m = op.m(), n = op.n();
  const Epilogue epilogue(cpu, op, m, n);
  const float keep = op.accumulate && !epilogue.has_stages() ? 1 : 0;

  const Tile tile = choose_tile(m, n, op.k());
  const int64_t across = ceil_div(n, tile.cols);
  const bool finish_in_cache = epilogue.has_stages() && across == 1;
  cpu.for_each_task(ceil_div(m, tile.rows) * across, [&](int64_t task) {
    const int64_t row = task / across * tile.rows, rows = std::min(tile.rows, m - row);
    const int64_t col = task % across * tile.cols, cols = std::min(tile.cols, n - col);
    multiply(op.layout, op.transposes_a() ? a.col_range(row, rows) : a.row_range(row, rows),
             op.transposes_b() ? b.row_range(col, cols) : b.col_range(col, cols),
             epilogue.product().block(row, rows, col, cols), keep);
    for (int64_t r = row; finish_in_cache && r < row + rows; ++r) epilogue.apply(r);
  });
  if (epilogue.has_stages() && !finish_in_cache) {
    cpu.for_each_row(m, [&](int64_t r) { epilogue.apply(r); });
  }
  turn_into_odds(cpu, op.odds, epilogue.out());
  quantize(cpu, epilogue.out(), op.fp8);
  add_column_sums(cpu, epilogue.out(), op.column_sums);
  take_head_dots(cpu, op.head_dots, epilogue.out());
  return epilogue.out();
}

void run(Context& cpu, const op::Activation& op) {
  const Matrix x = cpu(op.x), out = cpu(op.out);
  cpu.for_each_row(out.rows, [&](int64_t r) { activate(op.kind, x[r], out[r], out.cols); });
}

void run(Context& cpu, const op::ActivationBackward& op) {
  const Matrix d_out = cpu(op.d_out), saved = cpu(op.saved), d_x = cpu(op.d_x);
  cpu.for_each_row(d_x.rows, [&](int64_t r) {
    activate_backward(op.kind, d_out[r], saved[r], d_x[r], d_out.cols);
  });
}

void run(Context& cpu, const op::Rotary& op) {
  const Rotation rotation(cpu, op.rotation);
  const Matrix qkv = cpu(op.qkv);
  cpu.for_each_row(qkv.rows, [&](int64_t r) { rotation.forward(r, qkv[r]); });
}

void rotate_back(Context& cpu, const op::HeadRotation& heads, Matrix qkv, Matrix d_qkv) {
  const Rotation rotation(cpu, heads);
  cpu.for_each_row(d_qkv.rows, [&](int64_t r) { rotation.backward(r, qkv, d_qkv[r]); });
}

void run(Context& cpu, const op::RotaryBackward& op) {
  const Matrix d_qkv = cpu(op.d_qkv);
  const Matrix result = op.fp8 ? cpu.scratch(d_qkv.rows, d_qkv.cols) : d_qkv;
  cpu.for_each_row(op.fp8 ? d_qkv.rows : 0,
                   [&](int64_t r) { std::copy_n(d_qkv[r], d_qkv.cols, result[r]); });
  rotate_back(cpu, op.rotation, cpu(op.qkv), result);
  quantize(cpu, result, op.fp8);
}

}  // namespace stoker::cpu
