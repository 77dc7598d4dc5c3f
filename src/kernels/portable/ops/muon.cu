// Muon for a batch of equal matrices: five small kernels around cuBLAS's batched products. In each,
// blockIdx.y is the matrix. The matrix being orthogonalised, X, is bf16, with zero rows added up to
// a multiple of 8. A "line" is what has a variance: a row when rows >= cols, else a column.
#include <algorithm>

#include "kernels/portable/ops/muon.h"
#include "kernels/portable/ops/reduce.cuh"
#include "kernels/vendor/cublas.h"

namespace stoker::kernels {
namespace {

constexpr int kNormParts = 2 * kWarp;  // blocks that share one matrix's norm
constexpr float kTiny = 1e-10F;

struct Batch {
  MuonMatrix matrices[Muon::kMostMatrices];
  int64_t rows, cols;
  const UpdateSettings* settings;

  __host__ __device__ bool lines_are_rows() const { return rows >= cols; }
  __host__ __device__ int64_t lines() const { return lines_are_rows() ? rows : cols; }
};

// Tensors describe the first matrix of the batch.
struct Scratch {
  Scratch(int64_t count, int64_t rows, int64_t cols, void* memory) {
    const auto take = [&](DType dtype, int64_t height, int64_t width, int64_t copies) {
      const Tensor tensor{memory ? static_cast<char*>(memory) + bytes : nullptr, dtype, height,
                          width};
      bytes += round_up(tensor.bytes() * copies, 256);
      return tensor;
    };
    const int64_t height = round_up(rows, kPack);
    const int64_t side = std::min(height, cols);
    x = take(DType::bf16, height, cols, count);
    next_x = take(DType::bf16, height, cols, count);
    gram = take(DType::bf16, side, side, count);
    polynomial = take(DType::bf16, side, side, count);
    norm_parts = take(DType::f32, 1, kNormParts, count).as<float>();
    lines = take(DType::f32, 1, std::max(rows, cols), count).as<float>();
    cublas = take(DType::byte, 1, Cublas::kWorkspaceBytes, 1);
  }

  int64_t bytes = 0;
  Tensor x, next_x, gram, polynomial, cublas;
  float *norm_parts, *lines;
};

__global__ void momentum_kernel(const __grid_constant__ Batch batch, Tensor x, float* norm_parts) {
  const MuonMatrix& matrix = batch.matrices[blockIdx.y];
  const UpdateSettings now = *batch.settings;
  const float mu = now.muon_momentum;
  float squares = 0;
  for (int64_t at = pack_start(); at < x.size(); at += kNormParts * kThreads * kPack) {
    Floats ahead;
    if (at < batch.rows * batch.cols) {
      const Floats fresh = (1 - mu) * now.gradient_scale * load_f32(matrix.gradient + at);
      const Floats momentum = mu * load_f32(matrix.momentum + at) + fresh;
      store_f32(matrix.momentum + at, momentum);
      ahead = fresh + mu * momentum;
    }
    squares += dot(ahead, ahead);
    store(x, blockIdx.y * x.size() + at, ahead);
  }
  squares = block_sum(squares);
  if (threadIdx.x == 0) norm_parts[blockIdx.y * kNormParts + blockIdx.x] = squares;
}

__global__ void normalize_kernel(Tensor x, const float* norm_parts) {
  const float* parts = norm_parts + blockIdx.y * kNormParts + threadIdx.x % kWarp;
  const float norm = sqrtf(lane_sum(parts[0] + parts[kWarp]));
  if (pack_start() >= x.size()) return;
  const int64_t at = blockIdx.y * x.size() + pack_start();
  store(x, at, load(x, at) * (1 / (1.02F * norm + 1e-6F)));
}

// A warp takes a row.
__global__ void row_squares_kernel(Tensor x, int64_t rows, float* lines) {
  const int64_t row = thread_index() / kWarp;
  if (row >= rows) return;
  float squares = 0;
  for (int col = threadIdx.x % kWarp * kPack; col < x.cols; col += kWarpColumns) {
    const Floats values = load(x, blockIdx.y * x.size() + row * x.cols + col);
    squares += dot(values, values);
  }
  lines[blockIdx.y * rows + row] = lane_sum(squares);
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
__global__ void variance_kernel(const __grid_constant__ Batch batch, float beta2, float* lines) {
  float* variance = batch.matrices[blockIdx.y].variance;
  lines += blockIdx.y * batch.lines();
  const float share = 1.0F / min(batch.rows, batch.cols);
  float squares[2] = {};  // of X, and of X with its lines rescaled
  for (int line = threadIdx.x; line < batch.lines(); line += kThreads) {
    variance[line] = beta2 * variance[line] + (1 - beta2) * share * lines[line];
    const float factor = rsqrtf(fmaxf(variance[line], kTiny));
    squares[0] += lines[line];
    squares[1] += lines[line] * factor * factor;
    lines[line] = factor;
  }
  block_sums(squares);
  const float keep_norm = sqrtf(squares[0]) / fmaxf(sqrtf(squares[1]), kTiny);
  for (int line = threadIdx.x; line < batch.lines(); line += kThreads) lines[line] *= keep_norm;
}

__global__ void update_kernel(const __grid_constant__ Batch batch, Tensor x, const float* lines,
                              float base_rate) {
  const int64_t at = pack_start();
  if (at >= batch.rows * batch.cols) return;
  const MuonMatrix& matrix = batch.matrices[blockIdx.y];
  const UpdateSettings now = *batch.settings;
  lines += blockIdx.y * batch.lines();
  const Floats factor =
      batch.lines_are_rows() ? Floats(lines[at / batch.cols]) : load_f32(lines + at % batch.cols);
  const auto step = [&](float weight, float update) {
    const float decay = update * weight >= 0 ? now.muon_decay * weight : 0;
    return weight - base_rate * now.schedule * (update + decay);
  };
  const Floats weights =
      map(step, load_f32(matrix.master + at), factor * load(x, blockIdx.y * x.size() + at));
  store_f32(matrix.master + at, weights);
  if (matrix.weights) store(Tensor{matrix.weights}, at, weights);
}

// Leaves the result in scratch.x. The Gram matrix is that of the shorter side.
void orthogonalize(Scratch& scratch, int64_t count, int iterations, Cublas& cublas,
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
  Scratch scratch(count, op.rows, op.cols, workspace.data);
  const dim3 packs(blocks_for_packs(scratch.x.size()), count);

  momentum_kernel<<<dim3(kNormParts, count), kThreads, 0, stream>>>(batch, scratch.x,
                                                                    scratch.norm_parts);
  normalize_kernel<<<packs, kThreads, 0, stream>>>(scratch.x, scratch.norm_parts);
  check_launch("muon");
  orthogonalize(scratch, count, op.rule.iterations, cublas, stream);

  if (batch.lines_are_rows()) {
    const dim3 grid(ceil_div(op.rows * kWarp, kThreads), count);
    row_squares_kernel<<<grid, kThreads, 0, stream>>>(scratch.x, op.rows, scratch.lines);
  } else {
    constexpr int kLanes = 8;
    const dim3 grid(ceil_div(op.cols, kLanes * kPack), count);
    column_squares_kernel<<<grid, dim3(kLanes, kThreads / kLanes), 0, stream>>>(scratch.x,
                                                                                scratch.lines);
  }
  variance_kernel<<<dim3(1, count), kThreads, 0, stream>>>(batch, op.rule.beta2, scratch.lines);
  const float rate = op.rule.rate * std::sqrt(std::max(1.0, 1.0 * op.rows / op.cols));
  update_kernel<<<packs, kThreads, 0, stream>>>(batch, scratch.x, scratch.lines, rate);
  check_launch("muon");
}

int64_t muon_workspace_bytes(int64_t count, int64_t rows, int64_t cols) {
  return Scratch(count, rows, cols, nullptr).bytes;
}

}  // namespace stoker::kernels
