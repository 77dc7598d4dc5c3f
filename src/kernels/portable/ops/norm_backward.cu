#include "kernels/portable/ops/norm_layout.cuh"

namespace stoker::kernels {
namespace {

// Each block's share of the parameters' gradients, a row for each block.
struct BlockTotals {
  float *gain, *bias, *d_x, *a_scale, *b_scale;
};

// What a kernel has registers for.
enum class Terms : uint8_t { none, gain, all };

// See norm_layout.cuh. With g = d_out * gain and n the normalised input,
// d_x = rstd * (g - mean(g) - n * mean(g * n)), where RMSNorm has no mean(g). Bound by memory.
template <int kRows, bool kMix, Terms kTerms, bool kSplitRows = false>
__global__ void __launch_bounds__(kMostNormThreads)
    norm_backward_kernel(const __grid_constant__ NormBackward op,
                         const __grid_constant__ MixBackward mix, BlockTotals totals,
                         int strip_rows) {
  constexpr bool kGain = kTerms != Terms::none;
  constexpr bool kAll = kTerms == Terms::all;
  const int64_t rows = op.d_out.rows;
  const int cols = op.d_out.cols;
  const int col = norm_column();
  const float share = __fdividef(1, cols);
  const bool centered = kAll && op.mean;
  const bool normalized = !kMix && op.x_is_normalized;
  const Floats gain = kGain ? columns_or(op.gain, col, 1) : Floats(1);
  const float a_scale = kMix ? scalar_or(mix.a_scale, 1) : 1;
  const float b_scale = kMix ? scalar_or(mix.b_scale, 1) : 1;
  Fp8Writer fp8(kMix ? mix.fp8 : op.fp8);
  Floats d_gain, d_bias, d_x_sum;
  float d_scales[2] = {};

  for (int64_t first_row = int64_t{blockIdx.x} * strip_rows; first_row < rows;
       first_row += int64_t{gridDim.x} * strip_rows) {
    const int64_t end_row = min(first_row + strip_rows, rows);
    for (int64_t row = first_row; row < end_row; row += kRows) {
      const int64_t at = row * cols + col;
      const int live_rows = col < cols ? end_row - row : 0;
      Pack d_out[kRows], x[kRows], so_far[kRows], a[kRows], b[kRows], d_b_so_far[kRows];
      float mean[kRows], rstd[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto fetch = [&](const Tensor& tensor) {
          return load_pack(tensor, at + r * cols, r < live_rows && tensor);
        };
        d_out[r] = fetch(op.d_out);
        if (kMix) {
          a[r] = fetch(mix.a);
          b[r] = fetch(mix.b);
          d_b_so_far[r] = fetch(mix.d_b_so_far);
        } else {
          x[r] = fetch(op.x);
        }
        so_far[r] = fetch(op.d_x_so_far);
        const int64_t statistic = min(row + r, rows - 1);
        mean[r] = centered ? op.mean.as<float>()[statistic] : 0;
        rstd[r] = op.rstd.as<float>()[statistic];
      }
      // The gain's terms leave registers for few rows, so the next ones are prefetched.
      if (kGain && !kMix && col < cols) {
        int64_t later = row + kRows;
        if (later >= first_row + strip_rows) later += int64_t{gridDim.x - 1} * strip_rows;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (later + r >= rows) break;
          prefetch(op.d_out, (later + r) * cols + col);
          prefetch(op.x, (later + r) * cols + col);
          if (op.d_x_so_far) prefetch(op.d_x_so_far, (later + r) * cols + col);
        }
      }
      const auto normalize = [&](int r, const Pack& pack) {
        return (widen(pack) - mean[r]) * (normalized ? 1 : rstd[r]);
      };

      // Of g * n, then of g.
      float sums[kAll ? 2 * kRows : kRows] = {};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto add_terms = [&](const Floats& g, const Pack& pack) {
          sums[r] += dot(g, normalize(r, pack));
          if constexpr (kAll) sums[kRows + r] += sum_of(g);
        };
        if (kMix) x[r] = mixed(a_scale, a[r], b_scale, b[r]);
        if (kSplitRows) {
          for (int c = threadIdx.x * kPack; c < cols && row + r < end_row;
               c += blockDim.x * kPack) {
            const int64_t from = (row + r) * cols + c;
            add_terms(load(op.d_out, from) * columns_or(op.gain, c, 1), load_pack(op.x, from));
          }
        } else {
          add_terms(widen(d_out[r]) * gain, x[r]);
        }
      }
      block_sums(sums);

#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r >= live_rows) break;
        const int64_t to = at + r * cols;
        const Floats n = normalize(r, x[r]);
        const float by = !kMix && op.d_out_scales ? op.d_out_scales.as<float>()[row + r] : 1;
        const Floats d = widen(d_out[r]) * by;
        float mean_g = 0;
        if constexpr (kAll) mean_g = centered ? share * sums[kRows + r] * by : 0;
        Floats d_x = rstd[r] * (d * gain - mean_g - n * (share * sums[r] * by)) + widen(so_far[r]);
        if (kMix) {
          d_scales[0] += dot(d_x, widen(a[r]));
          d_scales[1] += dot(d_x, widen(b[r]));
          if (mix.d_b) store(mix.d_b, to, b_scale * d_x + widen(d_b_so_far[r]));
          d_x = a_scale * d_x;
        }
        if (kGain) d_gain += d * n;
        if (kAll) d_bias += d;
        if (kAll && !kMix) d_x_sum += d_x;
        if (const Tensor& out = kMix ? mix.d_a : op.d_x) store(out, to, d_x);
        fp8.put(row + r, to, d_x);
      }
    }
    fp8.end_strip(first_row, col);
  }
  fp8.finish();

  if (kGain && col < cols) {
    const int64_t to = int64_t{blockIdx.x} * cols + col;
    if (op.d_gain) store_f32(totals.gain + to, d_gain);
    if (kAll && op.d_bias) store_f32(totals.bias + to, d_bias);
    if (kAll && op.d_x_column_sums) store_f32(totals.d_x + to, d_x_sum);
  }
  if (kMix) {
    block_sums(d_scales);
    if (threadIdx.x > 0) return;
    totals.a_scale[blockIdx.x] = d_scales[0];
    totals.b_scale[blockIdx.x] = d_scales[1];
  }
}

int64_t most_blocks(int64_t rows, int64_t cols) {
  return std::min({rows, kMostPartials, ceil_div(kMiB, cols)});
}

// As many blocks as run at once, less those that would only unbalance the last round of strips.
template <typename Kernel>
int64_t resident_blocks(Kernel kernel, const NormLayout& layout, int64_t most) {
  int each = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, layout.threads,
                                                      layout.shared_bytes),
        "sizing norm_backward's grid");
  const int64_t room = int64_t{each} * multiprocessor_count() / layout.blocks_across;
  return ceil_div(layout.strips, ceil_div(layout.strips, std::clamp<int64_t>(room, 1, most)));
}

Terms terms_of(const NormBackward& op) {
  if (op.mean || op.d_bias || op.d_x_column_sums) return Terms::all;
  return op.gain || op.d_gain ? Terms::gain : Terms::none;
}

template <typename Kernel>
void launch(Kernel kernel, const NormBackward& op, const MixBackward& mix, Tensor workspace,
            cudaStream_t stream) {
  const int64_t cols = op.d_out.cols;
  const NormLayout layout(op.d_out.rows, cols, mix.a ? mix.fp8 : op.fp8);
  layout.reserve_shared_memory(kernel);
  const int64_t most = most_blocks(op.d_out.rows, cols);
  const bool has_totals = mix.a || terms_of(op) != Terms::none;
  const int64_t blocks = has_totals ? resident_blocks(kernel, layout, most) : layout.strips;

  const auto matrix = [&](int64_t index) { return workspace.as<float>() + index * most * cols; };
  const BlockTotals totals{matrix(0), matrix(1), matrix(2), matrix(3), matrix(3) + most};
  kernel<<<dim3(blocks, layout.blocks_across), layout.threads, layout.shared_bytes, stream>>>(
      op, mix, totals, layout.strip_rows);
  check_launch("norm_backward");
  add_partials({{totals.gain, op.d_gain},
                {totals.bias, op.d_bias},
                {totals.d_x, op.d_x_column_sums},
                {totals.a_scale, mix.d_a_scale},
                {totals.b_scale, mix.d_b_scale}},
               blocks, stream);
}

}  // namespace

void norm_backward(const NormBackward& op, Tensor workspace, cudaStream_t stream) {
  auto kernel = norm_backward_kernel<4, false, Terms::none>;
  if (terms_of(op) == Terms::gain) kernel = norm_backward_kernel<2, false, Terms::gain>;
  if (terms_of(op) == Terms::all) kernel = norm_backward_kernel<2, false, Terms::all>;
  if (op.d_out.cols > kWidestMixedNorm) kernel = norm_backward_kernel<1, false, Terms::all, true>;
  launch(kernel, op, {}, workspace, stream);
}

void mix_norm_backward(const NormBackward& norm, const MixBackward& mix, Tensor workspace,
                       cudaStream_t stream) {
  launch(terms_of(norm) == Terms::none ? norm_backward_kernel<2, true, Terms::none>
                                       : norm_backward_kernel<1, true, Terms::all>,
         norm, mix, workspace, stream);
}

int64_t norm_backward_workspace_bytes(int64_t rows, int64_t cols) {
  return most_blocks(rows, cols) * (3 * cols + 2) * sizeof(float);
}

}  // namespace stoker::kernels
