#pragma once

#include <numbers>

// Forward attention. A block owns 128 queries of one head, 32 to each of its four warps, and walks
// their keys 32 at a time with an online softmax. Bound by mma.sync's rate and, on the largest
// cards, by ldmatrix: with 32 rows to a warp, each fragment of keys or values feeds four products.
#include "kernels/portable/attention/key_stream.cuh"

namespace stoker::kernels::portable {

template <int kSize>
struct ForwardConfig : QueryTiling<kSize, kSize <= 128 ? 32 : 16, 32, kSize <= 64 ? 3 : 2> {
  static constexpr int kSharedBytes =
      (ForwardConfig::kQueries + ForwardConfig::kStreamRows) * SharedTile<kSize>::kRowBytes;
};

// Weights are 2^(scaled score - reference). A row's reference follows its largest score only once
// that is well ahead, which spares most tiles the rescaling of the output.
template <int kRows>
class OnlineSoftmax {
 public:
  __device__ OnlineSoftmax() {
    unrolled<kOwnRows>([&](int r) { reference_[r] = kBelowAnyScore; });
  }

  template <int kKeys, int kHeadSize>
  __device__ __forceinline__ void weigh(Accumulator<kRows, kKeys>& scores, float scale_log2,
                                        Accumulator<kRows, kHeadSize>& out) {
    float largest[kOwnRows];
    bool outgrown = false;
    unrolled<kOwnRows>([&](int r) {
      largest[r] = scores.own(r, 0);
      unrolled<kKeys / 4>([&](int c) { largest[r] = fmaxf(largest[r], scores.own(r, c)); });
      largest[r] *= scale_log2;
      outgrown |= largest[r] > reference_[r] + kHeadroom;
    });
    if (__any_sync(~0U, outgrown)) {
      unrolled<kOwnRows>([&](int r) {
        float next = fmaxf(largest[r], __shfl_xor_sync(~0U, largest[r], 1));
        next = fmaxf(next, __shfl_xor_sync(~0U, next, 2));
        // Each row decides alone, so that later positions cannot change its bits.
        if (next <= reference_[r] + kHeadroom) next = reference_[r];
        const float shrink = fast_exp2(reference_[r] - next);
        reference_[r] = next;
        total_[r] *= shrink;
        unrolled<kHeadSize / 4>([&](int c) { out.own(r, c) *= shrink; });
      });
    }
    scores.for_each([&](float& score, int r, int) {
      score = fast_exp2(fmaf(score, scale_log2, -reference_[r]));
      total_[r] += score;
    });
  }

  // Normalises `out` and writes the log-sum-exp of the first `rows` rows.
  template <int kHeadSize>
  __device__ __forceinline__ void finish(Accumulator<kRows, kHeadSize>& out, float* log_sum_exp,
                                         int rows) {
    unrolled<kOwnRows>([&](int r) {
      float total = total_[r] + __shfl_xor_sync(~0U, total_[r], 1);
      total += __shfl_xor_sync(~0U, total, 2);
      const float inverse = __fdividef(1, total);
      unrolled<kHeadSize / 4>([&](int c) { out.own(r, c) *= inverse; });
      if (out.column(0) == 0 && out.row(r) < rows) {
        log_sum_exp[out.row(r)] = (reference_[r] + __log2f(total)) * std::numbers::ln2_v<float>;
      }
    });
  }

 private:
  static constexpr int kOwnRows = kRows / 8;
  static constexpr float kHeadroom = 8;
  static constexpr float kBelowAnyScore = -1e30F;  // finite, so that hidden rows give 0 and no NaN
  float reference_[kOwnRows];
  float total_[kOwnRows] = {};
};

template <typename C>
__global__ __launch_bounds__(C::kThreads, C::kBlocksPerSm) void forward_kernel(Schedule s,
                                                                               AttentionForward f) {
  extern __shared__ __align__(16) char shared[];
  const typename C::Tile queries = {shared};
  const Job job = s.job();
  const int first_query = (s.tiles - 1 - job.rank) * C::kQueries;
  queries.template fetch<C::kQueries, C::kThreads>(
      {f.q, job.batch, job.head, first_query, s.length});
  KeyStream<C> stream(s, f, job, first_query, queries.from(C::kQueries));

  const int own_query = first_query + warp_index() * C::kWarpRows;
  const auto own_queries = queries.from(own_query - first_query);
  const auto band = Band<C::kWarpRows>::of_queries(s, f.document_start, job.batch, own_query);
  OnlineSoftmax<C::kWarpRows> softmax;
  Accumulator<C::kWarpRows, C::kHeadSize> out;
  stream.for_each_tile(band, [&](int key, const auto& keys, const auto& values) {
    Accumulator<C::kWarpRows, C::kKeys> scores;
    scores.add_dot_products(own_queries, keys);
    band.mask(scores, key);
    softmax.weigh(scores, f.scale * kLog2E, out);
    out.template add_product<C::kKeys>(scores.rounded(), values);
  });

  const int64_t sequence = int64_t{job.batch} * s.heads + job.head;
  softmax.finish(out, f.log_sum_exp + sequence * s.length + own_query, s.length - own_query);
  out.rounded().store({f.out, job.batch, job.head, own_query, s.length}, own_queries);
}

template <typename C>
void launch_forward(const AttentionForward& f, cudaStream_t stream) {
  launch<C>(forward_kernel<C>, "portable attention forward", stream,
            Schedule(f.shape, f.shape.heads, C::kQueries), f);
}

}  // namespace stoker::kernels::portable
