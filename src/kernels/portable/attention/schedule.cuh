#pragma once

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "kernels/portable/attention/tiles.cuh"

// Which block does which tile, and which queries and keys meet.
namespace stoker::kernels::portable {

inline constexpr int kSharedMemoryLimit = 99 * 1024;  // of sm_86, sm_89 and sm_120

struct Job {
  int batch;
  int head;
  int rank;  // 0 for a head's most costly tile
};

// The shape in 32 bits, with one block for each tile of each head.
struct Schedule {
  int length, window, heads, group;
  int tiles, tiled_heads, sequences, sequences_per_wave;

  Schedule(const AttentionShape& shape, int64_t heads_to_tile, int tile_rows)
      : length(static_cast<int>(shape.length)),
        window(static_cast<int>(std::min(shape.window, shape.length))),
        heads(static_cast<int>(shape.heads)),
        group(static_cast<int>(shape.heads / shape.kv_heads)),
        tiles(static_cast<int>(ceil_div(shape.length, tile_rows))),
        tiled_heads(static_cast<int>(heads_to_tile)),
        sequences(static_cast<int>(shape.batch * heads_to_tile)),
        sequences_per_wave(static_cast<int>(ceil_div(kBlocksPerWave, tiles))) {}

  int blocks() const { return sequences * tiles; }

  // A wave of heads is small enough to share the L2 cache. Its costly tiles start first, so that
  // the launch ends on cheap ones.
  __device__ Job job() const {
    const int block = static_cast<int>(blockIdx.x);
    const int first = block / (sequences_per_wave * tiles) * sequences_per_wave;
    const int width = min(sequences_per_wave, sequences - first);
    const int index = block - first * tiles;
    const int sequence = first + index % width;
    return {sequence / tiled_heads, sequence % tiled_heads, index / width};
  }

  __device__ int first_key(const int32_t* document_start, int batch, int query) const {
    query = min(query, length - 1);
    return max(query - window,
               document_start ? document_start[int64_t{batch} * length + query] : 0);
  }

  __device__ int last_query(const int32_t* document_start, int batch, int key) const {
    int last = min(key + window, length - 1);
    if (document_start == nullptr) return last;
    for (int seen = key; seen < last;) {
      const int middle = (seen + last + 1) / 2;
      if (document_start[int64_t{batch} * length + middle] <= key) {
        seen = middle;
      } else {
        last = middle - 1;
      }
    }
    return last;
  }

 private:
  static constexpr int kBlocksPerWave = 512;
};

// The columns that a warp's rows of scores may see. Lane r keeps the span of row r.
template <int kRows>
struct Band {
  int first, last;

  __device__ static Band of_queries(const Schedule& s, const int32_t* document_start, int batch,
                                    int first_query) {
    const int query = first_query + lane_index() % kRows;
    return {s.first_key(document_start, batch, query), query};
  }

  __device__ static Band of_keys(const Schedule& s, const int32_t* document_start, int batch,
                                 int first_key) {
    const int key = first_key + lane_index() % kRows;
    return {key, s.last_query(document_start, batch, key)};
  }

  __device__ bool touches(int first_column, int columns) const {
    return __any_sync(~0U, first_column <= last && first_column + columns > first);
  }

  // Sets hidden scores to minus infinity. Only tiles on the band's edges pay for it.
  template <int kColumns>
  __device__ __forceinline__ void mask(Accumulator<kRows, kColumns>& scores,
                                       int first_column) const {
    if (__all_sync(~0U, first_column >= first && first_column + kColumns - 1 <= last)) return;
    const int origin = first_column + scores.column(0);
    unrolled<kRows / 8>([&](int r) {
      const int low = __shfl_sync(~0U, first, scores.row(r)) - origin;
      const int high = __shfl_sync(~0U, last, scores.row(r)) - origin;
      unrolled<kColumns / 4>([&](int c) {
        const int column = c / 2 * 8 + c % 2;
        if (column < low || column > high) scores.own(r, c) = -INFINITY;
      });
    });
  }
};

template <typename Config, typename... Arguments>
void launch(void (*kernel)(Schedule, Arguments...), const char* name, cudaStream_t stream,
            const Schedule& schedule, const Arguments&... arguments) {
  static_assert(Config::kSharedBytes <= kSharedMemoryLimit);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Config::kSharedBytes),
        name);
  kernel<<<schedule.blocks(), Config::kThreads, Config::kSharedBytes, stream>>>(schedule,
                                                                                arguments...);
  check_launch(name);
}

}  // namespace stoker::kernels::portable
