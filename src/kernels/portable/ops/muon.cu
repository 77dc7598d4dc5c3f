// Muon for a batch of equal matrices: a few small kernels around cuBLAS's batched products. In
// each, blockIdx.y is the matrix. The matrix being orthogonalised, X, is bf16, with zero rows and
// columns added up to multiples of 8. A "line" is what has a variance: a row when rows >= cols,
// else a column.
#include <algorithm>

#include "kernels/portable/ops/muon.h"
#include "kernels/portable/ops/reduce.cuh"
#include "kernels/vendor/cublas.h"

namespace stoker::kernels {
namespace {

static_assert(kNormParts == 2 * kWarp && kMuonPadding == kPack);
constexpr float kTiny = 1e-10F;

struct Batch {
  MuonMatrix matrices[Muon::kMostMatrices];
  int64_t rows, cols;
  const UpdateSettings* settings;

  __host__ __device__ bool lines_are_rows() const { return rows >= cols; }
  __host__ __device__ int64_t lines() const { return lines_are_rows() ? rows : cols; }
  // From one matrix's figures for its lines to the next one's.
  __host__ __device__ int64_t line_stride() const { return round_up(lines(), kPack); }

  // Calls visit(lane, index) for the elements of a matrix that X's pack at `at` stands for.
  template <typename Visit>
  __device__ void for_each_ragged(int64_t at, Visit visit) const {
    const int64_t width = round_up(cols, kPack), row = at / width, col = at % width;
#pragma unroll
    for (int lane = 0; lane < kPack; ++lane) {
      if (col + lane < cols) visit(lane, row * cols + col + lane);
    }
  }
  __device__ Floats read(const float* matrix, int64_t at) const {
    if (cols % kPack == 0) return load_f32(matrix + at);
    Floats values;
    for_each_ragged(at, [&](int lane, int64_t index) { values[lane] = matrix[index]; });
    return values;
  }
  __device__ void write(float* matrix, int64_t at, const Floats& values) const {
    if (cols % kPack == 0) return store_f32(matrix + at, values);
    for_each_ragged(at, [&](int lane, int64_t index) { matrix[index] = values[lane]; });
  }
  __device__ void write(__nv_bfloat16* matrix, int64_t at, const Floats& values) const {
    if (cols % kPack == 0) return store(Tensor{matrix}, at, values);
    for_each_ragged(
        at, [&](int lane, int64_t index) { matrix[index] = __float2bfloat16(values[lane]); });
  }
};

__global__ void momentum_kernel(const __grid_constant__ Batch batch, Tensor x, float* norm_parts) {
  const MuonMatrix& matrix = batch.matrices[blockIdx.y];
  const UpdateSettings now = *batch.settings;
  const float mu = now.muon_momentum;
  float squares = 0;
  for (int64_t at = pack_start(); at < x.size(); at += kNormParts * kThreads * kPack) {
    Floats ahead;
    if (at < batch.rows * x.cols) {
      const Floats fresh = (1 - mu) * now.gradient_scale * batch.read(matrix.gradient, at);
      const Floats momentum = mu * batch.read(matrix.momentum, at) + fresh;
      batch.write(matrix.momentum, at, momentum);
      ahead = fresh + mu * momentum;
    }
    squares += dot(ahead, ahead);
    store(x, blockIdx.y * x.size() + at, ahead);
  }
  squares = block_sum(squares);
  if (threadIdx.x == 0) norm_parts[blockIdx.y * kNormParts + blockIdx.x] = squares;
}

__global__ void normalize_kernel(Tensor x, const float* norm_parts, float margin) {
  const float* parts = norm_parts + blockIdx.y * kNormParts + threadIdx.x % kWarp;
  const float norm = sqrtf(lane_sum(parts[0] + parts[kWarp]));
  if (pack_start() >= x.size()) return;
  const int64_t at = blockIdx.y * x.size() + pack_start();
  store(x, at, load(x, at) * (1 / (margin * norm + kLeastMuonNorm)));
}

// A warp takes a row.
__global__ void row_squares_kernel(Tensor x, int64_t rows, int64_t stride, float* lines) {
  const int64_t row = thread_index() / kWarp;
  if (row >= rows) return;
  float squares = 0;
  for (int col = threadIdx.x % kWarp * kPack; col < x.cols; col += kWarpColumns) {
    const Floats values = load(x, blockIdx.y * x.size() + row * x.cols + col);
    squares += dot(values, values);
  }
  lines[blockIdx.y * stride + row] = lane_sum(squares);
}

// Turns each row's sum of squares into the factor that balances the rows and then normalises X.
__global__ void balance_kernel(int64_t rows, int64_t stride, float margin, float* lines) {
  lines += blockIdx.y * stride;
  float squares[2] = {};  // of X, and of X with each row over its norm
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    const float factor = 1 / fmaxf(sqrtf(lines[row]), kLeastMuonNorm);
    squares[0] += lines[row];
    squares[1] += lines[row] * factor * factor;
    lines[row] = factor;
  }
  block_sums(squares);
  const float target = sqrtf(squares[0] / rows);
  const float common = target / (margin * target * sqrtf(squares[1]) + kLeastMuonNorm);
  for (int row = threadIdx.x; row < rows; row += kThreads) lines[row] *= common;
}

__global__ void scale_rows_kernel(Tensor x, int64_t rows, int64_t stride, const float* factors) {
  if (pack_start() >= rows * x.cols) return;
  const int64_t at = blockIdx.y * x.size() + pack_start();
  store(x, at, load(x, at) * factors[blockIdx.y * stride + pack_start() / x.cols]);
}

__global__ void column_squares_kernel(Tensor x, float* lines) {
  const int64_t col = pack_start();
  Floats squares;
#pragma unroll 4
  for (int row = threadIdx.y; row < x.rows && col < x.cols; row += blockDim.y) {
    const Floats values = load(x, blockIdx.y * x.size() + row * x.cols + col);
    squares += values * values;
  }
  squares = sum_down_block(squares);
  if (threadIdx.y == 0 && col < x.cols) store_f32(lines + blockIdx.y * x.cols + col, squares);
}

// Updates the variances, and turns each line's sum of squares into the factor from X to the update.
__global__ void variance_kernel(const __grid_constant__ Batch batch, MuonRule rule, float* lines) {
  float* variance = batch.matrices[blockIdx.y].variance;
  lines += blockIdx.y * batch.line_stride();
  const float side = min(batch.rows, batch.cols), share = 1 / side, beta2 = rule.beta2;
  float gain = 1;  // of X as a whole
  if (rule.fixed_norm) {
    float total = 0;
    for (int line = threadIdx.x; line < batch.lines(); line += kThreads) total += lines[line];
    gain = sqrtf(side) / fmaxf(sqrtf(block_sum(total)), kLeastMuonNorm);
  }
  float squares[2] = {};  // of X, and of X with its lines rescaled
  for (int line = threadIdx.x; line < batch.lines(); line += kThreads) {
    lines[line] *= gain * gain;
    variance[line] = beta2 * variance[line] + (1 - beta2) * share * lines[line];
    const float factor = rsqrtf(fmaxf(variance[line], kTiny));
    squares[0] += lines[line];
    squares[1] += lines[line] * factor * factor;
    lines[line] = factor;
  }
  block_sums(squares);
  const float keep_norm = gain * sqrtf(squares[0]) / fmaxf(sqrtf(squares[1]), kTiny);
  for (int line = threadIdx.x; line < batch.lines(); line += kThreads) lines[line] *= keep_norm;
}

__global__ void update_kernel(const __grid_constant__ Batch batch, Tensor x, const float* lines,
                              float base_rate) {
  const int64_t at = pack_start();
  if (at >= batch.rows * x.cols) return;
  const MuonMatrix& matrix = batch.matrices[blockIdx.y];
  const UpdateSettings now = *batch.settings;
  lines += blockIdx.y * batch.line_stride();
  const Floats factor =
      batch.lines_are_rows() ? Floats(lines[at / x.cols]) : load_f32(lines + at % x.cols);
  const auto step = [&](float weight, float update) {
    const float decay = update * weight >= 0 ? now.muon_decay * weight : 0;
    return weight - base_rate * now.schedule * (update + decay);
  };
  const Floats weights =
      map(step, batch.read(matrix.master, at), factor * load(x, blockIdx.y * x.size() + at));
  batch.write(matrix.master, at, weights);
  if (matrix.weights) batch.write(static_cast<__nv_bfloat16*>(matrix.weights), at, weights);
}

// Leaves the result in scratch.x. The Gram matrix is that of the shorter side.
void orthogonalize(MuonScratch& scratch, int64_t count, int iterations, Cublas& cublas,
                   cudaStream_t stream) {
  const auto product = [&](MatmulLayout layout, Tensor a, Tensor b, double alpha, Tensor c,
                           double beta, Tensor out) {
    cublas.batched({layout, a, b, c, out, count, static_cast<float>(alpha),
                    static_cast<float>(beta), scratch.cublas},
                   stream);
  };
  Tensor& x = scratch.x;
  const Tensor& gram = scratch.gram;
  const Tensor& polynomial = scratch.polynomial;
  const bool tall = x.rows > x.cols;
  for (int i = 0; i < iterations; ++i) {
    const auto [a, b, c] = kPolarExpress[i];
    product(tall ? MatmulLayout::tn : MatmulLayout::nt, x, x, 1, {}, 0, gram);
    product(MatmulLayout::nt, gram, gram, c, gram, b, polynomial);
    product(MatmulLayout::nn, tall ? x : polynomial, tall ? polynomial : x, 1, x, a,
            scratch.next_x);
    std::swap(x, scratch.next_x);
  }
}

}  // namespace

void muon(const Muon& op, Cublas& cublas, Tensor workspace, cudaStream_t stream) {
  const unsigned count = op.matrices.size();
  Batch batch{{}, op.rows, op.cols, op.settings};
  std::copy(op.matrices.begin(), op.matrices.end(), batch.matrices);
  MuonScratch scratch(count, op.rows, op.cols, workspace.data);
  const dim3 packs(blocks_for_packs(scratch.x.size()), count);

  momentum_kernel<<<dim3(kNormParts, count), kThreads, 0, stream>>>(batch, scratch.x,
                                                                    scratch.norm_parts);
  const int64_t stride = batch.line_stride();
  const auto sum_rows = [&] {
    const dim3 grid(ceil_div(op.rows * kWarp, kThreads), count);
    row_squares_kernel<<<grid, kThreads, 0, stream>>>(scratch.x, op.rows, stride, scratch.lines);
  };
  const float margin = op.rule.norm_margin;
  if (op.rule.balance_rows) {
    sum_rows();
    balance_kernel<<<dim3(1, count), kThreads, 0, stream>>>(op.rows, stride, margin, scratch.lines);
    scale_rows_kernel<<<packs, kThreads, 0, stream>>>(scratch.x, op.rows, stride, scratch.lines);
  } else {
    normalize_kernel<<<packs, kThreads, 0, stream>>>(scratch.x, scratch.norm_parts, margin);
  }
  check_launch("muon");
  orthogonalize(scratch, count, op.rule.iterations, cublas, stream);

  if (batch.lines_are_rows()) {
    sum_rows();
  } else {
    constexpr int kLanes = 8;
    const dim3 grid(ceil_div(op.cols, kLanes * kPack), count);
    column_squares_kernel<<<grid, dim3(kLanes, kThreads / kLanes), 0, stream>>>(scratch.x,
                                                                                scratch.lines);
  }
  variance_kernel<<<dim3(1, count), kThreads, 0, stream>>>(batch, op.rule, scratch.lines);
  const float rate = op.rule.rate * std::sqrt(std::max(1.0, 1.0 * op.rows / op.cols));
  update_kernel<<<packs, kThreads, 0, stream>>>(batch, scratch.x, scratch.lines, rate);
  check_launch("muon");
}

}  // namespace stoker::kernels
