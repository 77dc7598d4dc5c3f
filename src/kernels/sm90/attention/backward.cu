// Attention's backward pass. A persistent block takes tiles of 128 keys, and each step meets one
// tile of queries: 64 at head size 128, and 128 at head size 64. backward_plan.cuh gives the order.
//   warpgroup 0:      one warp draws tiles and loads them with TMA; two carry dQ to global memory
//   warpgroup 1:      dQ, from the scores' gradients in shared memory
//   warpgroups 2, 3:  64 keys each: scores, their gradients, and dK and dV, which stay in registers
//                     through all the heads of a group
// The three that multiply meet only at double buffers, so each one's arithmetic runs under the
// others' products. The bandwidth of shared memory bounds a step.
#include "kernels/sm90/attention/backward_keys.cuh"
#include "kernels/sm90/attention/backward_queries.cuh"
#include "kernels/sm90/attention/passes.h"

namespace stoker::kernels::hopper {
namespace {

constexpr int kThreads = 4 * kWarpgroup;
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
  constexpr int kRowThreads = kHeadSize / 8;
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
  uint4 out[kRows / kRowsAtOnce], d_out[kRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const int query = tile * kRows + i * kRowsAtOnce + threadIdx.x / kRowThreads;
    const Place at = {min(query, sizes.length - 1), head, batch};
    out[i] = __ldcs(packs_of(pass.forward.out, at) + threadIdx.x % kRowThreads);
    d_out[i] = __ldcs(packs_of(pass.d_out, at) + threadIdx.x % kRowThreads);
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
    float delta = dot_product(out[i], d_out[i]);
#pragma unroll
    for (int span = 1; span < kRowThreads; span *= 2) {
      delta += __shfl_xor_sync(0xffffffff, delta, span);
    }
    if (threadIdx.x % kRowThreads == 0) {
      statistics.delta[i * kRowsAtOnce + threadIdx.x / kRowThreads] = delta;
    }
  }
}

// Run by one whole warp, so that its state can live in uniform registers.
template <int kHeadSize, Ending kEnding>
__device__ __forceinline__ void load_tiles(const BackwardArguments& args,
                                           BackwardStorage<kHeadSize>& shared) {
  using Storage = BackwardStorage<kHeadSize>;
  constexpr int kRows = Storage::kRows;
  using Statistics = QueryStatistics<kRows>;
  const BackwardPlan& plan = args.plan;
  RingCursor<2> stage;
  for (RingCursor<2> drawn;; drawn.advance()) {
    drawn.wait_empty(shared.tile_handover);
    if (elect_one()) shared.tile[drawn.slot] = plan.draw(args.ticket_counter);
    __syncwarp();
    const KeyTile& tile = shared.tile[drawn.slot];
    const uint32_t tile_full = shared.tile_handover[drawn.slot].full();
    if (warp_uniform(tile.unit) < 0) {
      if (elect_one()) mbarrier_arrive(tile_full);
      return;
    }
    const Place keys = {warp_uniform(tile.key), warp_uniform(tile.kv_head),
                        warp_uniform(tile.batch)};
    const auto load_keys = [&](unsigned char* to, const TensorMap& map, uint32_t full) {
      mbarrier_arrive_expect(full, Storage::kKeyBytes);
      load_tile<kKeyTile, kHeadSize>(shared_offset(to), map, full, keys, Eviction::first);
    };
    if (elect_one()) {
      load_keys(shared.k[drawn.slot], args.k, tile_full);
      prefetch_tile<kHeadSize>(args.v, keys);
    }

    bool has_values = false;
    plan.for_each_step<kRows>(keys.position, [&](int query, int group_head) {
      const Place at = {query, keys.head * plan.sizes.group + group_head, keys.batch};
      const int index = (at.batch * plan.sizes.heads + at.head) * plan.query_tiles + query / kRows;
      stage.wait_empty(shared.query_handover);
      if (elect_one()) {
        const uint32_t full = shared.query_handover[stage.slot].full();
        mbarrier_arrive_expect(full, 2 * Storage::kQueryBytes + sizeof(Statistics));
        load_tile<kRows, kHeadSize>(shared_offset(shared.q[stage.slot]), args.q, full, at);
        load_tile<kRows, kHeadSize>(shared_offset(shared.d_out[stage.slot]), args.d_out, full, at);
        load_item<sizeof(Statistics)>(shared_offset(&shared.statistics[stage.slot]),
                                      args.statistics, full, index);
      }
      // Two stages hide a trip to L2 but not one to DRAM, which a query tile's first reader takes.
      const int next = query - kRows;
      if (next >= keys.position && plan.first_contributor(next) == keys.position && elect_one()) {
        prefetch_tile<kHeadSize>(args.q, {next, at.head, at.batch});
        prefetch_tile<kHeadSize>(args.d_out, {next, at.head, at.batch});
        prefetch_item<sizeof(Statistics)>(args.statistics, index - 1);
      }
      if (kEnding != Ending::plain && query < keys.position + kKeyTile && args.head_rstd) {
        prefetch_rstd<kRows>(args, at);
        prefetch_rstd<kRows>(args, {query, plan.sizes.heads + keys.head, keys.batch});
      }
      if (!has_values) {
        // The step before this one was the old tile's last. It is done with V once it has handed
        // over the scores' gradients.
        mbarrier_wait(shared.d_scores_handover[stage.slot ^ 1].full(), stage.lap ^ stage.slot ^ 1);
        if (elect_one()) load_keys(shared.v, args.v, shared_offset(&shared.v_full));
        has_values = true;
      }
      stage.advance();
    });
  }
}

template <int kHeadSize, Ending kEnding>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward_kernel(const __grid_constant__ BackwardArguments args) {
  using Storage = BackwardStorage<kHeadSize>;
  auto& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < 2; ++i) {
      shared.tile_handover[i].init(1, (Storage::kKeyWarps + 4 + kHalves) * kWarpThreads);
      shared.query_handover[i].init(1, Storage::kKeyWarps);
      shared.d_scores_handover[i].init(Storage::kKeyWarps, 4);
      shared.d_q_handover[i].init(4, 1);
    }
    mbarrier_init(shared_offset(&shared.v_full), 1);
    if (kEnding == Ending::rotated_fp8) shared.inverse_fp8_scale = 1 / args.fp8.scale->scale;
    fence_mbarrier_init();
  }
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<32>();
    if (warp == 0) {
      load_tiles<kHeadSize, kEnding>(args, shared);
    } else if (warp <= kHalves) {
      carry_query_gradients<kHeadSize, kEnding>(args, shared, warp - 1);
    }
  } else if (warp < 8) {
    shrink_registers<64>();
    compute_query_gradients<kHeadSize, kEnding>(args, shared, warp - 4);
  } else {
    grow_registers<208>();
    KeyGradients<kHeadSize, kEnding>(args, shared, warp - 8).run();
  }
}

// Byte offsets of the workspace's parts, after the sums.
struct Workspace {
  int64_t statistics, counters, bytes;

  Workspace(const AttentionShape& shape, const BackwardPlan& plan) {
    const int64_t rows = plan.query_tiles * query_tile_rows(shape.head_size);
    statistics = plan.sum_halves() * kHalfValues * sizeof(float);
    counters = statistics + shape.batch * shape.heads * rows / 64 * sizeof(QueryStatistics<64>);
    bytes = counters + (plan.sum_halves() + 1) * sizeof(int);
  }
};

template <int kHeadSize, Ending kEnding>
void launch(const AttentionBackward& pass, cudaStream_t stream) {
  constexpr int kRows = query_tile_rows(kHeadSize);
  const AttentionForward& forward = pass.forward;
  const AttentionShape& shape = forward.shape;
  const BackwardPlan plan(shape);
  const Workspace parts(shape, plan);
  char* workspace = static_cast<char*>(pass.workspace);
  int* counters = reinterpret_cast<int*>(workspace + parts.counters);
  // An FP8 copy lets the bf16 results be absent.
  const auto result_map = [&](const HeadTensor& result, int64_t heads) {
    if (kEnding == Ending::rotated_fp8 && result.data == nullptr) return TensorMap{};
    return make_head_map(result, shape, heads, kWarpRows);
  };
  const BackwardArguments args = {
      .q = make_head_map(forward.q, shape, shape.heads, kRows),
      .k = make_head_map(forward.k, shape, shape.kv_heads, kKeyTile),
      .v = make_head_map(forward.v, shape, shape.kv_heads, kKeyTile),
      .d_out = make_head_map(pass.d_out, shape, shape.heads, kRows),
      .d_q = result_map(pass.d_q, shape.heads),
      .d_k = result_map(pass.d_k, shape.kv_heads),
      .d_v = result_map(pass.d_v, shape.kv_heads),
      .statistics = make_array_map(workspace + parts.statistics, parts.counters - parts.statistics,
                                   sizeof(QueryStatistics<kRows>)),
      .sums_to_read = make_array_map(workspace, parts.statistics, kHalfValues * sizeof(float)),
      .plan = plan,
      .scale = forward.scale,
      .log2_scale = forward.scale * kLog2E,
      .sums = reinterpret_cast<float*>(workspace),
      .turns = counters,
      .ticket_counter = counters + plan.sum_halves(),
      .q_rows = forward.q,
      .d_q_rows = pass.d_q,
      .d_k_rows = pass.d_k,
      .rotary_table = pass.rotary_table,
      .head_rstd = pass.head_rstd,
      .fp8 = pass.fp8,
      .wants_d_v = pass.d_v.data != nullptr,
  };
  const auto gather = pass.out_dots ? attention_statistics_kernel<kHeadSize, true>
                                    : attention_statistics_kernel<kHeadSize, false>;
  const int threads = pass.out_dots ? kRows : kStatisticsThreads;
  gather<<<shape.batch * shape.heads * plan.query_tiles, threads, 0, stream>>>(
      pass, plan, workspace + parts.statistics, counters, plan.sum_halves() + 1);
  check_launch("hopper attention statistics");
  launch_persistent<BackwardStorage<kHeadSize>>(
      attention_backward_kernel<kHeadSize, kEnding>,
      std::min(plan.units * plan.key_tiles, multiprocessor_count()), kThreads, args, stream,
      "hopper attention backward");
}

}  // namespace

int64_t attention_workspace_bytes(const AttentionShape& shape) {
  return Workspace(shape, BackwardPlan(shape)).bytes;
}

void attention_backward(const AttentionBackward& pass, cudaStream_t stream) {
  if (pass.forward.shape.head_size == 64) return launch<64, Ending::plain>(pass, stream);
  if (pass.rotary_table == nullptr) return launch<128, Ending::plain>(pass, stream);
  if (!pass.fp8) return launch<128, Ending::rotated>(pass, stream);
  launch<128, Ending::rotated_fp8>(pass, stream);
}

}  // namespace stoker::kernels::hopper
