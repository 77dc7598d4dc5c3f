#pragma once

#include <array>

#include "kernels/sm90/gemm/tiles.h"

namespace stoker::kernels::sm90 {

// Kernels are compiled a family to a file, so that they build in parallel.
enum class Family : uint8_t { bf16_forward, bf16_backward, fp8_forward, fp8_backward, norm };

enum class NormStage : uint8_t { none, forward, backward };
enum class OddsStage : uint8_t { none, plain, capped };

// The parts of a Gemm that are fixed when its kernel is compiled. A bias, a stored preactivation,
// QK-norm and the choice of outputs cost one uniform branch each, and are left to run time.
struct Recipe {
  DType type = DType::bf16;  // of a
  MatmulLayout layout = MatmulLayout::nt;
  ActivationKind activation = ActivationKind::none;
  bool derivative = false;
  DType saved = DType::bf16;
  int head_size = 0;  // with rotary
  bool value_embedding = false;
  bool residual = false;
  NormStage norm = NormStage::none;
  bool mix = false;
  OddsStage odds = OddsStage::none;
  bool column_sums = false;
  bool head_dots = false;

  constexpr bool halves_width() const {
    return activation == ActivationKind::swiglu && !derivative;
  }
  constexpr bool doubles_width() const {
    return activation == ActivationKind::swiglu && derivative;
  }
  constexpr bool has_norm() const { return norm != NormStage::none; }
  constexpr bool takes_bias() const {
    // With column sums, rows past the end would add their bias.
    return !derivative && !column_sums && !head_dots && odds == OddsStage::none;
  }
  constexpr bool may_keep_b() const { return is_fp8(type) && !has_norm(); }
  constexpr bool may_write_fp8() const {
    return has_norm() || (is_fp8(type) && activation != ActivationKind::none);
  }
  // These epilogues bound their kernels, so they spare a multiplication for each value: the FP8
  // result's factor joins the product's.
  constexpr bool prescales() const {
    return is_fp8(type) && activation == ActivationKind::relu_squared;
  }
  constexpr DType fp8_result() const {
    return derivative || norm == NormStage::backward ? DType::e5m2 : DType::e4m3;
  }
  // The matrices, as large as the product, that the epilogue reads.
  constexpr int side_inputs() const {
    if (norm == NormStage::backward) return mix ? 5 : 2;
    return doubles_width() || mix ? 2 : derivative || residual || head_dots;
  }
  constexpr Family family() const {
    if (has_norm()) return Family::norm;
    if (is_fp8(type)) return type == DType::e4m3 ? Family::fp8_forward : Family::fp8_backward;
    return layout == MatmulLayout::nt ? Family::bf16_forward : Family::bf16_backward;
  }
  bool operator==(const Recipe&) const = default;
};

// Every kernel that is compiled. Any other combination is left to cuBLASLt and plain kernels.
inline constexpr auto kRecipes = [] {
  using enum ActivationKind;
  using enum DType;
  using enum MatmulLayout;
  return std::to_array<Recipe>({
      {.type = bf16},
      {.type = bf16, .residual = true},
      {.type = bf16, .activation = relu_squared},
      {.type = bf16, .activation = gelu},
      {.type = bf16, .activation = swiglu},
      {.type = bf16, .head_size = 64},
      {.type = bf16, .head_size = 128},
      {.type = e4m3},
      {.type = e4m3, .residual = true},
      {.type = e4m3, .activation = relu_squared},
      {.type = e4m3, .activation = gelu},
      {.type = e4m3, .activation = swiglu},
      {.type = e4m3, .head_size = 64},
      {.type = e4m3, .head_size = 128},
      {.type = bf16, .layout = nn},
      {.type = bf16, .layout = nn, .residual = true},
      {.type = bf16, .layout = nn, .activation = relu_squared, .derivative = true},
      {.type = bf16, .layout = nn, .activation = gelu, .derivative = true},
      {.type = bf16, .layout = nn, .activation = swiglu, .derivative = true},
      {.type = e5m2},
      {.type = e5m2, .residual = true},
      {.type = e5m2, .activation = relu_squared, .derivative = true, .saved = e4m3},
      {.type = e5m2, .activation = relu_squared, .derivative = true},
      {.type = e5m2, .activation = gelu, .derivative = true},
      {.type = e5m2, .activation = swiglu, .derivative = true},
      {.type = bf16, .residual = true, .norm = NormStage::forward},
      {.type = bf16, .residual = true, .norm = NormStage::forward, .mix = true},
      {.type = e4m3, .residual = true, .norm = NormStage::forward},
      {.type = e4m3, .residual = true, .norm = NormStage::forward, .mix = true},
      {.type = bf16, .layout = nn, .norm = NormStage::backward},
      {.type = bf16, .layout = nn, .norm = NormStage::backward, .mix = true},
      {.type = e5m2, .norm = NormStage::backward},
      {.type = e5m2, .norm = NormStage::backward, .mix = true},
      {.type = bf16, .layout = nn, .column_sums = true},
      {.type = e5m2, .column_sums = true},
      {.type = bf16, .layout = nn, .activation = gelu, .derivative = true, .column_sums = true},
      {.type = e5m2, .activation = gelu, .derivative = true, .column_sums = true},
      {.type = bf16, .head_size = 128, .value_embedding = true},
      {.type = e4m3, .head_size = 128, .value_embedding = true},
      {.type = bf16, .odds = OddsStage::plain},
      {.type = bf16, .odds = OddsStage::capped},
      {.type = bf16, .layout = nn, .head_dots = true},
      {.type = e5m2, .head_dots = true},
      {.type = bf16, .layout = nn, .column_sums = true, .head_dots = true},
      {.type = e5m2, .column_sums = true, .head_dots = true},
  });
}();

inline constexpr int kTileBlocks = 2;  // of 64 rows, as one wgmma covers
inline constexpr int kTileRows = kTileBlocks * kPanelRows;
inline constexpr int kTileColumns = 128;

// The ring's stages. What shared memory they leave goes to the epilogues.
inline constexpr int kStages = 5;
// A block that keeps b uses the same memory for that, and for a ring of at least this many of a.
inline constexpr int kFewestStagesOfA = 6;

// An epilogue reads and writes boxes of this size, each warp for itself.
inline constexpr int kBoxRows = 16;
inline constexpr int kBoxColumns = 64;

inline constexpr int kNormTile = 128;     // rows and columns
inline constexpr int kMostNormTiles = 8;  // across one row
inline constexpr int kWidestFirstColumns = 32;

struct NormArguments {
  TensorMap x, mix_a, d_b, transposed;  // what it writes beside the result
  bool writes_x, writes_mix_a, writes_transposed, x_is_normalized, has_d_b_so_far;
  float epsilon;
  float* rstd;
  const uint16_t* first_columns;
  int first_columns_width;
  const float *a_scale, *b_scale;
  float *d_a_scale, *d_b_scale;
  uint32_t* row_sums;  // one for each row of each tile, all bits set until it is known
};

// Where a matrix has a gate half and an up half, each has its own map, so that both are clipped.
struct FusedArguments {
  TensorMap a, b[2];
  TensorMap side[5];  // in the order that the epilogue reads them
  TensorMap preactivation[2], out[2], fp8[2];
  TileOrder order;
  Divisor ring_stages;
  int m, n, k_stages;  // n is the width of one half, where there are two
  const Fp8Scale *a_scale, *b_scale, *saved_scale;
  Fp8Scale* fp8_scale;
  const float* bias;
  float* column_sums;
  bool has_preactivation, has_out, has_fp8;

  const float* rotary_table;
  float* head_rstd;
  Divisor length;
  int rotated_heads;
  float head_norm_epsilon;

  const int32_t* tokens;
  const uint16_t* value_table;
  const float* value_gates;
  int value_heads;

  const float* target_scores;
  float* odds_sums;
  int vocab;
  float cap, inverse_cap;

  float* head_dots;
  int dotted_head_size;

  NormArguments norm;
};

FusedArguments fused_arguments(const Gemm& gemm, const Recipe& recipe);

// Readies the workspace, and returns how many clusters to launch.
int prepare_launch(const Gemm& gemm, const TileOrder& order, cudaStream_t stream);

using Launcher = void (*)(const Gemm&, cudaStream_t);

// Each file of kernels answers with the one for this recipe, or null.
Launcher find_bf16_forward(const Recipe& recipe);
Launcher find_bf16_backward(const Recipe& recipe);
Launcher find_fp8_forward(const Recipe& recipe);
Launcher find_fp8_backward(const Recipe& recipe);
Launcher find_norm(const Recipe& recipe);

void weight_gradient(const Gemm& gemm, cudaStream_t stream);

}  // namespace stoker::kernels::sm90
