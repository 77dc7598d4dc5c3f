#pragma once

#include "kernels/sm90/gemm/result_writer.cuh"
#include "kernels/sm90/gemm/side_inputs.cuh"

namespace stoker::kernels::sm90 {

// The epilogue for a RowNorm and its RowMix, in either direction.
//
// A norm needs a sum over each whole row, and a row spans several tiles. Neighbouring clusters work
// on those tiles at the same time, so each warp posts its rows' partial sums in global memory and
// waits for the others', while the block's other consumer keeps the tensor cores busy.
//
// The same few clusters meet on every row, and wait for no others. Clusters start in order, so when
// other work holds some SMs, the groups that are complete finish and make room for the rest.
//
// A thread's accumulators cover four rows, which it shares with three other lanes. Each of those
// four lanes looks after the statistics of one row, its `own_row`.
template <Recipe kRecipe, int kBytes>
class NormEpilogue {
 public:
  using Memory = WarpMemory<kRecipe, kBytes>;
  using Sums = float[2][2 * kBoxValues];

  __device__ NormEpilogue(const FusedArguments& args, const Memory& memory)
      : args_(args),
        norm_(args.norm),
        memory_(memory),
        side_(args.side, memory.read_slots(), memory.barriers),
        writer_(args, memory.write_slots()) {}

  __device__ void start_tile(int row, int column) {
    row_ = row;
    column_ = column;
    if constexpr (kBackward) own_rstd_ = own_row() < args_.m ? __ldg(norm_.rstd + own_row()) : 1;
    if (has_first_columns() && own_row() < args_.m) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first_columns(own_row())));
    }
  }

  // The side inputs' slots are free only once the warpgroup has met to take its turn.
  __device__ void during_stage(int stage) {
    if (stage == 0) side_.start_tile(row_, column_);
    side_.during_stage(stage, args_.k_stages);
  }

  __device__ void finish_tile(Sums& sums) {
    if constexpr (kBackward) {
      norm_gradient(sums);
      float d_a_scale = 0, d_b_scale = 0;
      for_each_box(sums, [&](const Box& box) { finish_gradient(box, d_a_scale, d_b_scale); });
      if constexpr (kRecipe.mix) {
        add_to_total(norm_.d_a_scale, d_a_scale);
        add_to_total(norm_.d_b_scale, d_b_scale);
      }
    } else {
      normalise(sums);
    }
    writer_.flush();
    if (norm_.writes_transposed) write_transposed(sums);
  }

  __device__ void finish() { writer_.finish(); }

 private:
  static_assert(kTileRows == kNormTile && kTileColumns == kNormTile);
  static constexpr bool kBackward = kRecipe.norm == NormStage::backward;
  static constexpr int kPlaces = 4;
  // Seconds' worth. If a row's other tiles can never start, the launch fails and does not hang.
  static constexpr int kMostPolls = 1 << 25;
  static constexpr int kStreamed = kRecipe.side_inputs() - kBackward;

  struct Box {
    float* values;
    int place, row, column;

    // Which of the thread's four rows holds value i.
    __device__ int row_of(int i) const { return place / 2 * 2 + i / 2 % 2; }
  };

  // A number for each of the thread's rows.
  struct PerRow {
    float of[4] = {};

    PerRow() = default;
    __device__ explicit PerRow(float own) {
#pragma unroll
      for (int row = 0; row < 4; ++row) of[row] = __shfl_sync(0xffffffff, own, row, 4);
    }
  };

  __device__ int own_row() const {
    return row_ + lane_index() / 4 + lane_index() % 2 * 8 + lane_index() / 2 % 2 * kPanelRows;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_box(Sums& sums, Visit visit) const {
#pragma unroll
    for (int place = 0; place < kPlaces; ++place) {
      visit(Box{sums[place / 2] + place % 2 * kBoxValues, place, row_ + place / 2 * kPanelRows,
                column_ + place % 2 * kBoxColumns});
    }
  }

  // The mean, over the whole of this lane's own row, of what the threads have summed.
  __device__ float row_mean(const PerRow& partial) const {
    float own = 0;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float sum = sum_over_row(partial.of[row]);
      if (lane_index() % 4 == row) own = sum;
    }
    const int tiles = args_.order.across();
    volatile uint32_t* posted = norm_.row_sums + row_ / kNormTile * tiles * kNormTile +
                                memory_.warp % 4 * 32 + lane_index();
    posted[column_] = __float_as_uint(own);
    constexpr uint32_t kUnknown = 0xffffffff;  // a NaN that no addition yields
    float total;
    bool waiting;
    int polls = 0;
    do {
      // A fault stands in for __trap(), with which ptxas gives the consumers too few registers.
      ptx::store_if(++polls == kMostPolls, nullptr, 0);
      uint32_t bits[kMostNormTiles];
#pragma unroll
      for (int tile = 0; tile < kMostNormTiles; ++tile) {
        bits[tile] = tile < tiles ? posted[tile * kNormTile] : 0;
      }
      total = 0;
      waiting = false;
#pragma unroll
      for (const uint32_t word : bits) {
        total += __uint_as_float(word);
        waiting |= word == kUnknown;
      }
    } while (__any_sync(0xffffffff, waiting));
    return __fdividef(total, args_.n);
  }

  __device__ void normalise(Sums& sums) {
    const float scale = product_scale<kRecipe>(args_);
    PerRow squares;
    for_each_box(sums, [&](const Box& box) {
      float* values = box.values;
      const auto residual = side_[box.place * kStreamed];
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) values[i] = values[i] * scale + residual[i];
      if constexpr (kRecipe.mix) {
        if (norm_.writes_mix_a) writer_.write_bf16(values, norm_.mix_a, box.row, box.column);
        const float a_scale = __ldg(norm_.a_scale), b_scale = __ldg(norm_.b_scale);
        const auto b = side_[box.place * kStreamed + 1];
#pragma unroll
        for (int i = 0; i < kBoxValues; ++i) values[i] = a_scale * values[i] + b_scale * b[i];
      }
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) squares.of[box.row_of(i)] += values[i] * values[i];
      if (norm_.writes_x) writer_.write_bf16(values, norm_.x, box.row, box.column);
    });

    const float own = rsqrtf(row_mean(squares) + norm_.epsilon);
    if (column_ == 0 && own_row() < args_.m) norm_.rstd[own_row()] = own;
    const PerRow rstd(own);
    for_each_box(sums, [&](const Box& box) {
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) box.values[i] *= rstd.of[box.row_of(i)];
      writer_.write(box.values, box.row, box.column);
    });
  }

  __device__ bool has_first_columns() const {
    return kBackward && column_ == 0 && norm_.first_columns;
  }

  __device__ const uint16_t* first_columns(int64_t row) const {
    return norm_.first_columns + row * norm_.first_columns_width;
  }

  __device__ void add_first_columns(Sums& sums, float factor) const {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      PackedBox<DType::bf16> addend;
#pragma unroll
      for (int p = 0; p < kWidestFirstColumns / 4; ++p) {
        const int row = row_ + block * kPanelRows + lane_index() / 4 + p % 2 * 8;
        const int column = p / 2 * 8 + lane_index() % 4 * 2;
        const bool inside = row < args_.m && column < norm_.first_columns_width;
        addend.pairs[p] =
            inside ? __ldg(reinterpret_cast<const uint32_t*>(first_columns(row) + column)) : 0;
      }
#pragma unroll
      for (int i = 0; i < kWidestFirstColumns / 2; ++i) sums[block][i] += addend[i] * factor;
    }
  }

  // With n the norm's result and g its gradient, x's is rstd * (g - n * mean(g * n)).
  __device__ void norm_gradient(Sums& sums) {
    const float scale = product_scale<kRecipe>(args_);
    if (has_first_columns()) add_first_columns(sums, __fdividef(1, scale));
    const PerRow factor(own_rstd_ * scale);
    PerRow products;
    for_each_box(sums, [&](const Box& box) {
      const auto x = side_.peek(box.place);
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) {
        box.values[i] *= factor.of[box.row_of(i)];
        products.of[box.row_of(i)] += box.values[i] * x[i];
      }
    });
    const float to_n = norm_.x_is_normalized ? 1 : own_rstd_;
    const PerRow along_x(row_mean(products) * to_n * to_n);
    for_each_box(sums, [&](const Box& box) {
      auto x = side_[box.place];
      ptx::pin_registers(x.pairs);  // or the first pass's unpacked copies would be kept, and spill
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) box.values[i] -= x[i] * along_x.of[box.row_of(i)];
    });
  }

  __device__ void finish_gradient(const Box& box, float& d_a_scale, float& d_b_scale) {
    float* values = box.values;
    const int first = kPlaces + box.place * kStreamed;
    const auto so_far = side_[first];
#pragma unroll
    for (int i = 0; i < kBoxValues; ++i) values[i] += so_far[i];
    if constexpr (kRecipe.mix) {
      d_a_scale += dot(values, side_[first + 1]);
      d_b_scale += dot(values, side_[first + 2]);
      const float a_scale = __ldg(norm_.a_scale), b_scale = __ldg(norm_.b_scale);
      const auto d_b_so_far = side_[first + 3];
      float d_b[kBoxValues];
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) {
        d_b[i] = b_scale * values[i] + (norm_.has_d_b_so_far ? d_b_so_far[i] : 0);
      }
      writer_.write_bf16(d_b, norm_.d_b, box.row, box.column);
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) values[i] *= a_scale;
    }
    writer_.write(values, box.row, box.column);
  }

  __device__ static float dot(const float* values, const PackedBox<DType::bf16>& box) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kBoxValues; ++i) sums[i % 2] += values[i] * box[i];
    return sums[0] + sums[1];
  }

  __device__ static void add_to_total(float* total, float value) {
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) value += __shfl_xor_sync(0xffffffff, value, mask);
    if (lane_index() == 0) atomicAdd(total, value);
  }

  // The warpgroup assembles the whole transposed tile where its side inputs were, so that global
  // memory gets runs of 128 tokens.
  __device__ void write_transposed(Sums& sums) {
    static_assert(4 * Memory::kReadBytes >= kNormTile * kNormTile);
    const int warp = memory_.warp % 4;
    const uint32_t tile = memory_.read_slots() - warp * Memory::kReadBytes;
    const uint32_t barrier = kFirstFreeBarrier + memory_.warp / 4;
    const float factor = writer_.fp8_factor();
    ptx::named_barrier_sync(barrier, kWarpgroupThreads);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const uint32_t first = tile + lane_index() / 4 +
                               ptx::swizzled_offset(lane_index() % 4 * 2 + odd, 4 * block + warp);
#pragma unroll
        for (int group = 0; group < kNormTile / 8; ++group) {
          const float* four = sums[block] + 4 * group;
          const uint32_t rows =
              to_fp8_pair<kRecipe.fp8_result()>(four[odd] * factor, four[2 + odd] * factor);
          asm volatile("st.shared.u8 [%0], %1; st.shared.u8 [%0 + 8], %2;" ::"r"(
                           first + group * 8 * kRowBytes),
                       "r"(rows), "r"(rows >> 8)
                       : "memory");
        }
      }
    }
    ptx::fence_async_shared();
    ptx::named_barrier_sync(barrier, kWarpgroupThreads);
    if (warp == 0 && ptx::elect_one()) {
      ptx::tma_store(norm_.transposed, tile, row_, column_);
      ptx::tma_commit();
      ptx::tma_wait_read();
    }
    __syncwarp();
  }

  const FusedArguments& args_;
  const NormArguments& norm_;
  const Memory memory_;
  SideInputs<DType::bf16, kStreamed, Memory::kReadBytes, kBackward> side_;
  ResultWriter<kRecipe, Memory::kWriteSlots> writer_;
  int row_ = 0, column_ = 0;
  float own_rstd_ = 1;
};

}  // namespace stoker::kernels::sm90
