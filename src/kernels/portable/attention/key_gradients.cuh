#pragma once

// The main backward kernel. A block owns 128 keys of one KV head and walks the queries that see
// them, 32 or 64 a step, through every head of the group. Scores are computed transposed, so they
// go from one product to the next in registers. Two warps share each 32 keys:
//   warps 0 to 3:  hold the keys; compute the probabilities, and from them d_v
//   warps 4 to 7:  hold the values; compute the scores' gradients, and from them d_k and d_q
// One warp has no room for both sums of 32 keys, and with 16 keys ldmatrix would bound the kernel.
// As it is, the latency between a warp's phases does.
//
// The probabilities pass through shared memory, where their gradients replace them. Unless the pass
// is deterministic, those are multiplied by the keys one step later, and added to d_q with atomics.
#include "kernels/portable/attention/workspace.cuh"
#include "kernels/ptx/barrier.cuh"

namespace stoker::kernels::portable {

// ptxas needs a few more registers there, and a head of 128 leaves none.
#if __CUDA_ARCH__ == 800
inline constexpr bool kIsSm80 = true;
#else
inline constexpr bool kIsSm80 = false;
#endif

template <int kSize>
struct KeyConfig {
  static constexpr int kHeadSize = kSize;
  static constexpr int kPairs = 4;
  static constexpr int kRoleThreads = kPairs * kLanes;
  static constexpr int kThreads = 2 * kRoleThreads;
  static constexpr int kWarpRows = kSize <= 128 ? 32 : 16;
  static constexpr int kKeys = kPairs * kWarpRows;
  static constexpr int kQueries = kSize <= 64 ? 64 : kWarpRows;
  static constexpr bool kNarrowDq = kSize % 32 != 0 || kSize == 32 || (kSize == 128 && kIsSm80);
  static constexpr int kDqChannels = kNarrowDq ? 16 : 32;

  using Tile = SharedTile<kHeadSize>;
  using Scores = SharedTile<kQueries>;  // a row for each key
  static constexpr int kSharedBytes = (kKeys + 4 * kQueries) * Tile::kRowBytes +
                                      2 * kKeys * Scores::kRowBytes +
                                      2 * kQueries * sizeof(QueryStatistics);
};

// Where a step's queries come from.
struct QuerySource {
  GlobalRows queries, d_out;
  const QueryStatistics* statistics;

  __device__ void advance(int rows) {
    queries.advance(rows);
    d_out.advance(rows);
    statistics += rows;
  }
};

// One of the two sets of buffers that steps use in turn.
template <typename C>
struct QueryStage {
  typename C::Tile queries, d_out;
  typename C::Scores scores;
  const QueryStatistics* statistics;

  __device__ QueryStage(const typename C::Tile& keys, int step)
      : queries(keys.from(C::kKeys + (step & 1) * 2 * C::kQueries)),
        d_out(queries.from(C::kQueries)) {
    const typename C::Scores both = {keys.from(C::kKeys + 4 * C::kQueries).data};
    scores = both.from((step & 1) * C::kKeys);
    statistics = both.template at<QueryStatistics>(2 * C::kKeys, 0) + (step & 1) * C::kQueries;
  }

  __device__ __forceinline__ void fetch(const QuerySource& source) const {
    queries.template fetch<C::kQueries, C::kRoleThreads>(source.queries);
    d_out.template fetch<C::kQueries, C::kRoleThreads>(source.d_out);
    const int pair = 2 * thread_index();
    if (pair < C::kQueries)
      ptx::copy_async(ptx::shared_offset(statistics + pair), source.statistics + pair);
  }

  // The statistics of an accumulator's column c. One load brings two neighbouring queries'.
  template <typename Scores>
  __device__ __forceinline__ QueryStatistics statistics_of(int c) const {
    const float4 two = *reinterpret_cast<const float4*>(statistics + Scores::column(c & ~1));
    return c % 2 ? QueryStatistics{two.z, two.w} : QueryStatistics{two.x, two.y};
  }
};

// One warp's part in the block's work.
template <typename C>
class KeyWarp {
  using Scores = Accumulator<C::kWarpRows, C::kQueries>;

 public:
  __device__ KeyWarp(const Schedule& s, const AttentionBackward& b, const Workspace& w,
                     char* shared, int pair)
      : s_(s),
        b_(b),
        w_(w),
        keys_{shared},
        job_(s.job()),
        first_key_(job_.rank * C::kKeys),
        own_row_(pair * C::kWarpRows),
        final_query_(s.last_query(b.forward.document_start, job_.batch, first_key_ + C::kKeys - 1)),
        steps_(s.group * ((final_query_ - first_key_) / C::kQueries + 1)),
        band_(Band<C::kWarpRows>::of_keys(s, b.forward.document_start, job_.batch,
                                          first_key_ + own_row_)),
        head_(job_.head * s.group),
        query_(first_key_) {}

  __device__ __forceinline__ void sum_value_gradients() {
    keys_.template fetch<C::kKeys, C::kRoleThreads>(
        {b_.forward.k, job_.batch, job_.head, first_key_, s_.length});
    QuerySource source = source_of_step();
    QueryStage<C>(keys_, 0).fetch(source);
    ptx::wait_for_copies();
    meet_block();
    Operand<C::kWarpRows, C::kHeadSize> keys;
    keys.load(keys_.from(own_row_));
    const float scale_log2 = b_.forward.scale * kLog2E;
    Accumulator<C::kWarpRows, C::kHeadSize> d_v;

#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const QueryStage<C> stage(keys_, step);
      const int query = query_;
      advance();
      source.advance(C::kQueries);
      if (query_ == first_key_) source = source_of_step();
      if (step + 1 < steps_) QueryStage<C>(keys_, step + 1).fetch(source);
      if (band_.touches(query, C::kQueries)) {
        Scores scores;
        scores.add_dot_products(keys, stage.queries);
        band_.mask(scores, query);
        scores.for_each([&](float& score, int, int c) {
          const float log2_sum = stage.template statistics_of<Scores>(c).log2_sum_exp;
          score = fast_exp2(fmaf(score, scale_log2, -log2_sum));
        });
        auto probabilities = scores.rounded();
        probabilities.store(stage.scores.from(own_row_));
        ptx::named_barrier_arrive(pair_barrier(), 2 * kLanes);
        d_v.template add_product<C::kQueries>(probabilities, stage.d_out);
      }
      ptx::wait_for_copies();
      meet_block();
    }
    // The other warps still read the keys, so this leaves through the stages.
    d_v.rounded().store(own_rows_of(b_.d_v), keys_.from(C::kKeys + own_row_));
  }

  __device__ __forceinline__ void sum_key_gradients() {
    Operand<C::kWarpRows, C::kHeadSize> values;
    values.load(own_rows_of(b_.forward.v));
    Accumulator<C::kWarpRows, C::kHeadSize> d_k;
    meet_block();

#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const QueryStage<C> stage(keys_, step);
      const auto own_scores = stage.scores.from(own_row_);
      if (band_.touches(query_, C::kQueries)) {
        Scores d_p;
        d_p.add_dot_products(values, stage.d_out);
        ptx::named_barrier_sync(pair_barrier(), 2 * kLanes);
        Operand<C::kWarpRows, C::kQueries> probabilities;
        probabilities.load(own_scores);
        d_p.for_each([&](float& value, int r, int c) {
          value = probabilities.own(r, c) *
                  (value - stage.template statistics_of<Scores>(c).mean_d_probability);
        });
        auto d_scores = d_p.rounded();
        __syncwarp();
        d_scores.store(own_scores);
        d_k.template add_product<C::kQueries>(d_scores, stage.queries);
      } else {
        Operand<C::kWarpRows, C::kQueries>{}.store(own_scores);
      }
      meet_block();
      if (!b_.deterministic) add_d_q(stage.scores);
      advance();
    }
    ptx::named_barrier_sync(kRoleBarrier, C::kRoleThreads);
    d_k.rounded(b_.forward.scale).store(own_rows_of(b_.d_k), keys_.from(own_row_));
  }

 private:
  static constexpr int kRoleBarrier = 1 + C::kPairs;
  __device__ int pair_barrier() const { return 1 + own_row_ / C::kWarpRows; }
  static __device__ void meet_block() { ptx::named_barrier_sync(kRoleBarrier + 1, C::kThreads); }

  __device__ GlobalRows own_rows_of(const HeadTensor& tensor) const {
    return {tensor, job_.batch, job_.head, first_key_ + own_row_, s_.length};
  }

  __device__ QuerySource source_of_step() const {
    return {{b_.forward.q, job_.batch, head_, query_, s_.length},
            {b_.d_out, job_.batch, head_, query_, s_.length},
            w_.statistics + w_.row(s_, job_.batch, head_, query_)};
  }

  __device__ __forceinline__ void advance() {
    query_ += C::kQueries;
    if (query_ > final_query_) {
      query_ = first_key_;
      ++head_;
    }
  }

  __device__ __forceinline__ void add_d_q(const typename C::Scores& d_scores) const {
    constexpr int kSlices = C::kHeadSize / C::kDqChannels;
    constexpr int kTasks = C::kQueries / C::kWarpRows * kSlices;
    float* sums = w_.d_q_sums + w_.row(s_, job_.batch, head_, query_) * C::kHeadSize;
#pragma unroll 1
    for (int round = 0; round * C::kPairs < kTasks; ++round) {
      const int task = round * C::kPairs + own_row_ / C::kWarpRows;
      if (kTasks % C::kPairs != 0 && task >= kTasks) return;
      const int row = task / kSlices * C::kWarpRows;
      const int channel = task % kSlices * C::kDqChannels;
      Accumulator<C::kWarpRows, C::kDqChannels> d_q;
      d_q.template add_product<C::kKeys>(
          [&](int m, int k) { return d_scores.from(0, row).template across<true>(k, m); },
          keys_.from(0, channel));
      float* own = sums + row * C::kHeadSize + channel * Workspace::kSumRows + lane_index();
      d_q.for_each([&](float value, int r, int c) {
        atomicAdd(own + Workspace::sum_offset<C::kHeadSize>(r, c), value);
      });
    }
  }

  const Schedule& s_;
  const AttentionBackward& b_;
  const Workspace& w_;
  const typename C::Tile keys_;
  const Job job_;
  const int first_key_, own_row_, final_query_, steps_;
  const Band<C::kWarpRows> band_;
  int head_, query_;
};

template <typename C>
__global__ __launch_bounds__(C::kThreads, 1) void key_gradients_kernel(
    const __grid_constant__ Schedule s, const __grid_constant__ AttentionBackward b,
    const __grid_constant__ Workspace w) {
  extern __shared__ __align__(16) char shared[];
  const int warp = warp_index();
  if (warp < C::kPairs) {
    KeyWarp<C>(s, b, w, shared, warp).sum_value_gradients();
  } else {
    // In reverse, so that the pairs that work at a band's edge are spread over all four schedulers.
    KeyWarp<C>(s, b, w, shared, 2 * C::kPairs - 1 - warp).sum_key_gradients();
  }
}

template <typename C>
void launch_key_gradients(const AttentionBackward& b, cudaStream_t stream) {
  static_assert(Workspace::kPadding % C::kQueries == 0 && C::kKeys % C::kQueries == 0);
  const AttentionShape& shape = b.forward.shape;
  launch<C>(key_gradients_kernel<C>, "portable attention key gradients", stream,
            Schedule(shape, shape.kv_heads, C::kKeys), b, Workspace(shape, b.workspace));
}

}  // namespace stoker::kernels::portable
