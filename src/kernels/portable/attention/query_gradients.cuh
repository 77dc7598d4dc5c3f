#pragma once

// d_q without atomics, at the price of computing the scores and their gradients a second time.
// A block owns 64 queries of one head, 16 to each of its four warps, which hold them in registers
// with their d_out and walk the keys 64 at a time. Bound as the forward kernel is.
#include "kernels/portable/attention/key_stream.cuh"
#include "kernels/portable/attention/workspace.cuh"

namespace stoker::kernels::portable {

template <int kSize>
struct QueryConfig : QueryTiling<kSize, 16, kSize <= 128 ? 64 : 16, 2> {
  static constexpr int kSharedBytes = QueryConfig::kStreamRows * SharedTile<kSize>::kRowBytes;
  // Registers hold this many channels of d_q, so a wider head walks its keys twice.
  static constexpr int kChannels = std::min(kSize, 128);
};

template <typename C>
__global__ __launch_bounds__(C::kThreads,
                             C::kBlocksPerSm) void query_gradients_kernel(Schedule s,
                                                                          AttentionBackward b,
                                                                          Workspace w) {
  extern __shared__ __align__(16) char shared[];
  const AttentionForward& f = b.forward;
  const typename C::Tile buffers = {shared};
  const Job job = s.job();
  const int first_query = (s.tiles - 1 - job.rank) * C::kQueries;
  const int own_query = first_query + warp_index() * C::kWarpRows;
  using Sum = Accumulator<C::kWarpRows, C::kChannels>;
  Operand<C::kWarpRows, C::kHeadSize> queries, d_out;
  queries.load({f.q, job.batch, job.head, own_query, s.length});
  d_out.load({b.d_out, job.batch, job.head, own_query, s.length});
  QueryStatistics statistics[C::kWarpRows / 8];
  unrolled<C::kWarpRows / 8>([&](int r) {
    const int query = min(own_query + Sum::row(r), s.length - 1);
    statistics[r] = w.statistics[w.row(s, job.batch, job.head, query)];
  });
  const auto band = Band<C::kWarpRows>::of_queries(s, f.document_start, job.batch, own_query);
  const float scale_log2 = f.scale * kLog2E;

#pragma unroll 1
  for (int channel = 0; channel < C::kHeadSize; channel += C::kChannels) {
    Sum d_q;
    KeyStream<C> stream(s, f, job, first_query, buffers);
    stream.for_each_tile(band, [&](int key, const auto& keys, const auto& values) {
      Accumulator<C::kWarpRows, C::kKeys> scores, d_p;
      scores.add_dot_products(queries, keys);
      band.mask(scores, key);
      d_p.add_dot_products(d_out, values);
      d_p.for_each([&](float& value, int r, int c) {
        value = fast_exp2(fmaf(scores.own(r, c), scale_log2, -statistics[r].log2_sum_exp)) *
                (value - statistics[r].mean_d_probability);
      });
      d_q.template add_product<C::kKeys>(d_p.rounded(), keys.from(0, channel));
    });

    __syncthreads();  // the result leaves through the buffers
    GlobalRows target(b.d_q, job.batch, job.head, own_query, s.length);
    target.data = target.at<char>(0, channel);
    d_q.rounded(f.scale).store(target, {buffers.from(own_query - first_query).data});
    __syncthreads();
  }
}

template <typename C>
void launch_query_gradients(const AttentionBackward& b, cudaStream_t stream) {
  const AttentionShape& shape = b.forward.shape;
  launch<C>(query_gradients_kernel<C>, "portable attention query gradients", stream,
            Schedule(shape, shape.heads, C::kQueries), b, Workspace(shape, b.workspace));
}

}  // namespace stoker::kernels::portable
