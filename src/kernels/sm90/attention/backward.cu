#include "kernels/sm90/attention/backward_kernel.cuh"
#include "kernels/sm90/attention/launching.cuh"
#include "kernels/sm90/attention/passes.h"

namespace stoker::kernels::hopper {
namespace {

constexpr int kStatisticsThreads = 256;

__device__ const uint4* packs_of(const HeadTensor& tensor, Place at) {
  return reinterpret_cast<const uint4*>(row_of(tensor, at));
}

__device__ float dot_product(uint4 a, uint4 b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = __bfloat1622float2(reinterpret_cast<const __nv_bfloat162*>(&a)[i]);
    const float2 y = __bfloat1622float2(reinterpret_cast<const __nv_bfloat162*>(&b)[i]);
    sum += x.x * y.x + x.y * y.y;
  }
  return sum;
}

// A block gathers one query tile's statistics, and clears its share of the counters. Bound by
// reading out and d_out, unless their dot products are given; then a thread takes a row.
template <int kHeadSize, bool kHasDots>
__global__ void __launch_bounds__(kStatisticsThreads)
    attention_statistics_kernel(AttentionBackward pass, BackwardPlan plan, void* all_statistics,
                                int* counters, int counter_count) {
  constexpr int kRows = query_tile_rows(kHeadSize);
  constexpr int kRowThreads = stored_width(kHeadSize) / 8;
  constexpr int kRowsAtOnce = kStatisticsThreads / kRowThreads;
  const Sizes& sizes = plan.sizes;
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread < counter_count) counters[thread] = 0;

  const int head = blockIdx.x % sizes.heads;
  const int tile = blockIdx.x / sizes.heads % plan.query_tiles;
  const int batch = blockIdx.x / sizes.heads / plan.query_tiles;
  const int64_t sequence = batch * sizes.heads + head;
  auto& statistics =
      static_cast<QueryStatistics<kRows>*>(all_statistics)[sequence * plan.query_tiles + tile];

  const int rounds = kHasDots ? 0 : kRows / kRowsAtOnce;
  const bool has_channels = threadIdx.x % kRowThreads * 8 < pass.forward.shape.head_size;
  const int pack = has_channels ? threadIdx.x % kRowThreads : 0;
  uint4 out[kRows / kRowsAtOnce], d_out[kRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const int query = tile * kRows + i * kRowsAtOnce + threadIdx.x / kRowThreads;
    const Place at = {min(query, sizes.length - 1), head, batch};
    out[i] = __ldcs(packs_of(pass.forward.out, at) + pack);
    d_out[i] = __ldcs(packs_of(pass.d_out, at) + pack);
  }
  if (threadIdx.x < kRows) {
    const int query = tile * kRows + threadIdx.x;
    statistics.log2_sum[threadIdx.x] =
        query < sizes.length ? pass.forward.log_sum_exp[sequence * sizes.length + query] * kLog2E
                             : INFINITY;
    statistics.first_key[threadIdx.x] =
        first_visible_key(sizes, pass.forward.document_start, batch, query);
    if constexpr (kHasDots) {
      const float* dots = pass.out_dots + (int64_t{head} * sizes.batch + batch) * sizes.length;
      statistics.delta[threadIdx.x] = dots[min(query, sizes.length - 1)];
    }
  }
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    float delta = has_channels ? dot_product(out[i], d_out[i]) : 0;
#pragma unroll
    for (int span = 1; span < kRowThreads; span *= 2) {
      delta += __shfl_xor_sync(0xffffffff, delta, span);
    }
    if (threadIdx.x % kRowThreads == 0) {
      statistics.delta[i * kRowsAtOnce + threadIdx.x / kRowThreads] = delta;
    }
  }
}

template <int kHeadSize, int kKeySize>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    attention_backward_kernel(const __grid_constant__ BackwardArguments args) {
  run_backward<kHeadSize, NoEnding, kKeySize>(args);
}

inline TensorMap make_array_map(const void* data, int64_t bytes, int item_bytes) {
  return make_tensor_map(
      data, 1,
      {{kLineBytes, 1, kLineBytes}, {bytes / kLineBytes, kLineBytes, item_bytes / kLineBytes}}, 0);
}

TensorMap make_statistics_map(const AttentionBackward& pass, const BackwardWorkspace& parts,
                              int item_bytes) {
  return make_array_map(static_cast<char*>(pass.workspace) + parts.statistics,
                        parts.counters - parts.statistics, item_bytes);
}

template <int kRows>
BackwardArguments make_arguments(const AttentionBackward& pass, const BackwardPlan& plan,
                                 const BackwardWorkspace& parts) {
  const AttentionForward& forward = pass.forward;
  const AttentionShape& shape = forward.shape;
  char* workspace = static_cast<char*>(pass.workspace);
  int* counters = reinterpret_cast<int*>(workspace + parts.counters);
  const auto result_map = [&](const HeadTensor& result, int64_t heads, int64_t channels) {
    if (result.data == nullptr) return TensorMap{};
    return make_head_map(result, shape, heads, channels, kWarpRows);
  };
  return {
      .q = make_key_map(forward.q, shape, shape.heads, kRows),
      .k = make_key_map(forward.k, shape, shape.kv_heads, kKeyTile),
      .v = make_value_map(forward.v, shape, shape.kv_heads, kKeyTile),
      .d_out = make_value_map(pass.d_out, shape, shape.heads, kRows),
      .d_q = result_map(pass.d_q, shape.heads, shape.query_size()),
      .d_k = result_map(pass.d_k, shape.kv_heads, shape.query_size()),
      .d_v = result_map(pass.d_v, shape.kv_heads, shape.head_size),
      .statistics = make_statistics_map(pass, parts, sizeof(QueryStatistics<kRows>)),
      .sums_to_read = make_array_map(workspace, parts.statistics, kHalfValues * sizeof(float)),
      .plan = plan,
      .scale = forward.scale,
      .log2_scale = forward.scale * kLog2E,
      .sums = reinterpret_cast<float*>(workspace),
      .turns = counters,
      .ticket_counter = counters + plan.sum_halves(),
      .body = pass.ending ? *pass.ending_arguments : BodyArguments{},
  };
}

template <int kHeadSize>
void gather_statistics(const AttentionBackward& pass, const BackwardPlan& plan,
                       const BackwardWorkspace& parts, cudaStream_t stream) {
  constexpr int kRows = query_tile_rows(kHeadSize);
  const AttentionShape& shape = pass.forward.shape;
  char* workspace = static_cast<char*>(pass.workspace);
  int* counters = reinterpret_cast<int*>(workspace + parts.counters);
  const auto gather = pass.out_dots ? attention_statistics_kernel<kHeadSize, true>
                                    : attention_statistics_kernel<kHeadSize, false>;
  const int threads = pass.out_dots ? kRows : kStatisticsThreads;
  gather<<<shape.batch * shape.heads * plan.query_tiles, threads, 0, stream>>>(
      pass, plan, workspace + parts.statistics, counters, plan.sum_halves() + 1);
  check_launch("hopper attention statistics");
}

template <int kHeadSize, int kKeySize>
void launch(const AttentionBackward& pass, const BackwardPlan& plan, const BackwardWorkspace& parts,
            cudaStream_t stream) {
  const BackwardArguments args = make_arguments<query_tile_rows(kHeadSize)>(pass, plan, parts);
  gather_statistics<kHeadSize>(pass, plan, parts, stream);
  const int blocks = std::min(plan.units * plan.key_tiles, multiprocessor_count());
  if (pass.ending) return pass.ending->launch(blocks, kBackwardThreads, &args, stream);
  launch_persistent<BackwardStorage<kHeadSize>>(attention_backward_kernel<kHeadSize, kKeySize>,
                                                blocks, kBackwardThreads, args, stream,
                                                "hopper attention backward");
}

void launch_wide(const AttentionBackward& pass, const BackwardPlan& plan,
                 const BackwardWorkspace& parts, cudaStream_t stream) {
  const char* statistics = static_cast<char*>(pass.workspace) + parts.statistics;
  gather_statistics<256>(pass, plan, parts, stream);
  wide_key_gradients(pass, make_statistics_map(pass, parts, sizeof(WideStatistics)), stream);
  wide_query_gradients(pass, reinterpret_cast<const WideStatistics*>(statistics), stream);
}

}  // namespace

void attention_backward(const AttentionBackward& pass, cudaStream_t stream) {
  const AttentionShape& shape = pass.forward.shape;
  const BackwardPlan plan{backward_layout(shape)};
  const BackwardWorkspace parts(shape, plan);
  if (is_wide(shape.head_size)) return launch_wide(pass, plan, parts, stream);
  with_kernel_sizes(shape, [&]<int kHeadSize, int kKeySize>() {
    launch<kHeadSize, kKeySize>(pass, plan, parts, stream);
  });
}

}  // namespace stoker::kernels::hopper
