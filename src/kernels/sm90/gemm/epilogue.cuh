#pragma once

#include "kernels/sm90/gemm/column_sums.cuh"
#include "kernels/sm90/gemm/result_writer.cuh"
#include "kernels/sm90/gemm/rotary.cuh"
#include "kernels/sm90/gemm/side_inputs.cuh"
#include "kernels/sm90/gemm/softmax_odds.cuh"
#include "kernels/sm90/gemm/value_embedding.cuh"

namespace stoker::kernels::sm90 {

// One warp's part of an epilogue: two boxes of each of the tile's blocks. Those are a head of 128,
// or with SwiGLU 64 gate columns and their 64 up columns.
// The warp owns kBytes of shared memory.
template <Recipe kRecipe, int kBytes>
class Epilogue {
 public:
  using Memory = WarpMemory<kRecipe, kBytes>;

  __device__ Epilogue(const FusedArguments& args, const Memory& memory)
      : args_(args),
        side_(args.side, memory.read_slots(), memory.barriers),
        writer_(args, memory.write_slots()),
        rotary_(args),
        factor_(product_scale<kRecipe>(args)) {
    if constexpr (kRecipe.derivative && kRecipe.activation == ActivationKind::relu_squared) {
      factor_ *= is_fp8(kRecipe.saved) ? 2 * sqrtf(args.saved_scale->scale) : 2;
    }
    if constexpr (kRecipe.prescales()) factor_ *= prescale();
  }

  // Starts fetching what the epilogue will read. `row` is this warp's first.
  __device__ void start_tile(int row, int column) {
    row_ = row;
    column_ = column;
    side_.start_tile(row, column);
    if constexpr (kRecipe.value_embedding) embedding_.start_tile(args_, row, column);
    if constexpr (kHasOdds) odds_.start_tile(args_, row);
    if (kEarlyBias && has_bias()) {
#pragma unroll
      for (int group = 0; group < kColumnGroups; ++group) bias_[group] = load_bias(group);
    }
  }

  __device__ void during_stage(int stage) {
    side_.during_stage(stage, args_.k_stages);
    if constexpr (kRecipe.value_embedding) embedding_.during_stage(args_, stage, writer_);
  }

  __device__ void finish_tile(float (&sums)[kTileBlocks][kTileColumns / 2]) {
    scale_and_bias(sums);
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      float* values = sums[block];
      const int row = row_ + block * kPanelRows;
      if constexpr (kRecipe.halves_width()) {
        swiglu(values, values + kBoxValues, row, column_);
      } else {
        if constexpr (kRecipe.head_size > 0)
          rotary_.apply(args_, values, row + lane_index() / 4, column_);
        if constexpr (kHasOdds) odds_.apply(args_, values, block, row, column_);
        finish_box(values, 2 * block, row, column_);
        finish_box(values + kBoxValues, 2 * block + 1, row, column_ + kBoxColumns);
      }
    }
    writer_.flush();
    if constexpr (kRecipe.column_sums) column_sums_.add(args_, sums, column_);
  }

  __device__ void finish() {
    if constexpr (kRecipe.column_sums) column_sums_.flush(args_);
    writer_.finish();
  }

 private:
  static constexpr int kColumnGroups = kTileColumns / 8;
  // Side inputs take the registers that would hold a bias during the main loop.
  static constexpr bool kEarlyBias = kRecipe.side_inputs() == 0;
  static constexpr bool kHasOdds = kRecipe.odds != OddsStage::none;

  __device__ bool has_bias() const { return kRecipe.takes_bias() && args_.bias; }

  __device__ float prescale() const {
    return kRecipe.derivative ? writer_.fp8_factor() : sqrtf(writer_.fp8_factor());
  }

  __device__ float2 load_bias(int group) const {
    constexpr int kPerHalf = kColumnGroups / (kRecipe.halves_width() ? 2 : 1);
    const int column = column_ + group % kPerHalf * 8;
    const auto* pairs =
        reinterpret_cast<const float2*>(args_.bias + group / kPerHalf * args_.n + column);
    return column < args_.n ? __ldg(pairs + lane_index() % 4) : float2{};
  }

  __device__ void scale_and_bias(float (&sums)[kTileBlocks][kTileColumns / 2]) const {
    const auto transform = [&](auto function) {
#pragma unroll
      for (int group = 0; group < kColumnGroups; ++group) {
#pragma unroll
        for (auto& block : sums) function(block + 4 * group, group);
      }
    };
    if (has_bias()) {
      const float by = kRecipe.prescales() ? prescale() : 1;
      transform([&](float* four, int group) {
        const float2 bias = kEarlyBias ? bias_[group] : load_bias(group);
#pragma unroll
        for (int i = 0; i < 4; ++i) four[i] = four[i] * factor_ + (i % 2 ? bias.y : bias.x) * by;
      });
    } else {
      transform([&](float* four, int) {
#pragma unroll
        for (int i = 0; i < 4; ++i) four[i] *= factor_;
      });
    }
  }

  __device__ void finish_box(float* values, int box, int row, int column) {
    if constexpr (kRecipe.doubles_width()) {
      swiglu_derivative(values, box, row, column);
    } else if constexpr (kRecipe.derivative) {
      const auto saved = side_[box];
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) {
        values[i] = kRecipe.activation == ActivationKind::gelu
                        ? times_gelu_slope(values[i], saved[i])
                        : values[i] * fast_sqrt(saved[i]);
      }
    } else if constexpr (kRecipe.prescales()) {
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) values[i] *= fabsf(values[i]);  // the writer rectifies
    } else if constexpr (kRecipe.activation != ActivationKind::none) {
      if (args_.has_preactivation) writer_.write_bf16(values, args_.preactivation[0], row, column);
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) {
        values[i] *=
            kRecipe.activation == ActivationKind::gelu ? gelu_gate(values[i]) : fmaxf(values[i], 0);
      }
    } else if constexpr (kRecipe.residual) {
      const auto residual = side_[box];
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) values[i] += residual[i];
    } else if constexpr (kRecipe.value_embedding) {
      static_assert(kRecipe.head_size == kTileColumns);
      embedding_.add(values, box, writer_);
    } else if constexpr (kRecipe.head_dots) {
      take_head_dots(values, box, row, column);
    }
    writer_.write(values, row, column);
  }

  // A head is one box or two.
  __device__ void take_head_dots(const float* values, int box, int row, int column) {
    const bool is_wide = args_.dotted_head_size > kBoxColumns;
    if (box % 2 == 0 || !is_wide) dots_[0] = dots_[1] = 0;
    const auto with = side_[box];
    const auto rounded = rounded_to_bf16(values);
#pragma unroll
    for (int i = 0; i < kBoxValues; ++i) dots_[i / 2 % 2] += rounded[i] * with[i];
    if (column >= args_.n || (box % 2 == 0 && is_wide)) return;
    const int64_t head = is_wide ? column / kTileColumns : column / kBoxColumns;
    store_row_sums(dots_, args_.head_dots + head * args_.m, row, args_.m);
  }

  __device__ void swiglu(float* gate, float* up, int row, int column) {
    if (args_.has_preactivation) {
      writer_.write_bf16(gate, args_.preactivation[0], row, column);
      writer_.write_bf16(up, args_.preactivation[1], row, column);
    }
#pragma unroll
    for (int i = 0; i < kBoxValues; ++i) up[i] *= gate[i] * fast_sigmoid(gate[i]);
    writer_.write(up, row, column);
  }

  // Writes the up half's gradient, and leaves the gate half's in `values`.
  __device__ void swiglu_derivative(float* values, int box, int row, int column) {
    const auto gate = side_[2 * box];
    const auto up = side_[2 * box + 1];
    float up_gradient[kBoxValues];
#pragma unroll
    for (int i = 0; i < kBoxValues; ++i) {
      const float sigmoid = fast_sigmoid(gate[i]);
      const float silu = gate[i] * sigmoid;
      up_gradient[i] = values[i] * silu;
      values[i] *= up[i] * (sigmoid + (silu - silu * sigmoid));
    }
    writer_.write(up_gradient, row, column, 1);
  }

  const FusedArguments& args_;
  SideInputs<kRecipe.saved, kRecipe.side_inputs(), Memory::kReadBytes> side_;
  ResultWriter<kRecipe, Memory::kWriteSlots> writer_;
  Rotary<kRecipe.head_size> rotary_;
  ValueEmbedding embedding_;
  Odds<kRecipe.odds == OddsStage::capped> odds_;
  ColumnSums column_sums_;
  float dots_[2];
  int row_ = 0, column_ = 0;
  float factor_;
  float2 bias_[kColumnGroups];
};

}  // namespace stoker::kernels::sm90
