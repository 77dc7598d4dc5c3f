#pragma once

// What the backward kernels share, and the memory-bound passes that fill it and empty it.
#include "kernels/portable/attention/schedule.cuh"

namespace stoker::kernels::portable {

struct __align__(8) QueryStatistics {
  float log2_sum_exp;  // infinite in padding, whose probabilities are then 0
  float mean_d_probability;
};

static_assert(sizeof(QueryStatistics) == 2 * sizeof(float));

// Each head's rows are padded to a multiple of kPadding.
struct Workspace {
  static constexpr int kPadding = kPortablePadding;
  static constexpr int kSumRows = 16;

  int padded_length;
  int64_t rows;
  QueryStatistics* statistics;
  // fp32 sums of d_q, in tiles of kSumRows rows, ordered so that a warp's atomics are contiguous.
  float* d_q_sums;

  Workspace(const AttentionShape& shape, void* memory)
      : padded_length(static_cast<int>(round_up(shape.length, kPadding))),
        rows(shape.batch * shape.heads * padded_length),
        statistics(static_cast<QueryStatistics*>(memory)),
        d_q_sums(memory ? reinterpret_cast<float*>(statistics + rows) : nullptr) {}

  int64_t sum_bytes(int64_t head_size) const { return rows * head_size * int64_t{sizeof(float)}; }

  __device__ int64_t row(const Schedule& s, int batch, int head, int query) const {
    return (int64_t{batch} * s.heads + head) * padded_length + query;
  }

  // Where lane 0's Accumulator::own(r, c) lies, from a tile's start. The other lanes follow it.
  template <int kHeadSize>
  __device__ static int sum_offset(int r, int c) {
    return r / 2 * kSumRows * kHeadSize + (c / 2 * 4 + r % 2 * 2 + c % 2) * kLanes;
  }
};

struct PassConfig {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = 0;
};

// A block takes kPadding rows of a head, four lanes to a row.
template <int kHeadSize>
__global__ __launch_bounds__(PassConfig::kThreads) void statistics_kernel(Schedule s,
                                                                          AttentionBackward b,
                                                                          Workspace w) {
  static_assert(PassConfig::kThreads == 4 * Workspace::kPadding);
  const Job job = s.job();
  const int query = job.rank * Workspace::kPadding + thread_index() / 4;
  const GlobalRows out(b.forward.out, job.batch, job.head, query, s.length);
  const GlobalRows d_out(b.d_out, job.batch, job.head, query, s.length);
  float sum = 0;
  unrolled<(kHeadSize / kChunk + 3) / 4>([&](int pass) {
    const int column = (4 * pass + thread_index() % 4) * kChunk;
    if (query >= s.length || column >= kHeadSize) return;
    const uint4 left = __ldg(out.at<uint4>(0, column));
    const uint4 right = __ldg(d_out.at<uint4>(0, column));
    unrolled<kChunk>([&](int i) {
      sum += __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(&left)[i]) *
             __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(&right)[i]);
    });
  });
  sum += __shfl_xor_sync(~0U, sum, 1);
  sum += __shfl_xor_sync(~0U, sum, 2);
  if (thread_index() % 4 != 0) return;
  const float* log_sum_exp =
      b.forward.log_sum_exp + (int64_t{job.batch} * s.heads + job.head) * s.length;
  w.statistics[w.row(s, job.batch, job.head, query)] = {
      query < s.length ? log_sum_exp[query] * kLog2E : INFINITY, sum};
}

// A block takes kPadding rows of a head, eight to a warp.
template <int kHeadSize>
__global__ __launch_bounds__(PassConfig::kThreads) void round_d_q_kernel(Schedule s,
                                                                         AttentionBackward b,
                                                                         Workspace w) {
  const Job job = s.job();
  const int query = job.rank * Workspace::kPadding + thread_index() / kLanes * 8 + lane_index() % 8;
  if (query >= s.length) return;
  const int row = query % Workspace::kSumRows;
  const float* sums = w.d_q_sums + w.row(s, job.batch, job.head, query - row) * kHeadSize;
  const GlobalRows d_q(b.d_q, job.batch, job.head, query, s.length);
  const float scale = b.forward.scale;
  unrolled<(kHeadSize / kChunk + 3) / 4>([&](int pass) {
    const int chunk = 4 * pass + lane_index() / 8;
    if (chunk * kChunk >= kHeadSize) return;
    const auto four_lanes = [&](int c) {
      return __ldg(
          reinterpret_cast<const float4*>(sums + Workspace::sum_offset<kHeadSize>(row / 8, c)) +
          row % 8);
    };
    const float4 even = four_lanes(2 * chunk);
    const float4 odd = four_lanes(2 * chunk + 1);
    *d_q.at<uint4>(0, chunk * kChunk) = {
        pack_bf16(scale * even.x, scale * odd.x), pack_bf16(scale * even.y, scale * odd.y),
        pack_bf16(scale * even.z, scale * odd.z), pack_bf16(scale * even.w, scale * odd.w)};
  });
}

inline void launch_pass(void (*kernel)(Schedule, AttentionBackward, Workspace),
                        const AttentionBackward& b, cudaStream_t stream) {
  const AttentionShape& shape = b.forward.shape;
  launch<PassConfig>(kernel, "portable attention backward", stream,
                     Schedule(shape, shape.heads, Workspace::kPadding), b,
                     Workspace(shape, b.workspace));
}

}  // namespace stoker::kernels::portable
