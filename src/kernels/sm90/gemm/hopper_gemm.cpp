#include <algorithm>
#include <limits>

#include "core/error.h"
#include "kernels/sm90/gemm/recipe.h"

namespace stoker::kernels {
namespace sm90 {
namespace {

// Beyond this the error of an angle in fp32 would pass bf16's rounding.
constexpr int64_t kLongestRotation = 16384;
// Coordinates are 32 bits wide, and may overshoot by a tile.
constexpr int64_t kLongestSide = std::numeric_limits<int32_t>::max() / 2;

// The maps of a matrix's `halves` equal ranges of columns.
void map_boxes(TensorMap* maps, const Tensor& matrix, int halves) {
  if (!matrix) return;
  const int bytes = static_cast<int>(size_of(matrix.dtype));
  const int64_t width = matrix.cols / halves;
  for (int half = 0; half < halves; ++half) {
    maps[half] = make_tensor_map(matrix.as<char>() + half * width * bytes, bytes,
                                 {{width, 1, kBoxColumns}, {matrix.rows, matrix.cols, kBoxRows}},
                                 kBoxColumns * bytes);
  }
}

Recipe recipe_of(const Gemm& gemm) {
  return {.type = gemm.a.dtype,
          .layout = gemm.layout,
          .activation = gemm.activation,
          .derivative = static_cast<bool>(gemm.saved),
          .saved = gemm.saved ? gemm.saved.dtype : DType::bf16,
          .head_size = gemm.rotary_table ? static_cast<int>(gemm.heads.head_size) : 0,
          .value_embedding = static_cast<bool>(gemm.value_embedding.table),
          .residual = gemm.residual && !gemm.norm.backward,
          .norm = !gemm.norm.rstd      ? NormStage::none
                  : gemm.norm.backward ? NormStage::backward
                                       : NormStage::forward,
          .mix = gemm.mix.a_scale != nullptr,
          .odds = !gemm.odds.sums     ? OddsStage::none
                  : gemm.odds.cap > 0 ? OddsStage::capped
                                      : OddsStage::plain,
          .column_sums = static_cast<bool>(gemm.column_sums),
          .head_dots = static_cast<bool>(gemm.head_dots.dots)};
}

bool operands_fit(const Gemm& gemm) {
  const auto [m, n, k] = shape_of(gemm);
  const int64_t aligned = 16 / size_of(gemm.a.dtype);
  return gemm.b.dtype == (is_fp8(gemm.a.dtype) ? DType::e4m3 : DType::bf16) &&
         is_fp8(gemm.a.dtype) == is_fp8(gemm.b.dtype) && gemm.a.cols % aligned == 0 &&
         gemm.b.cols % aligned == 0 && n % aligned == 0 && m > 0 && n > 0 && k > 0 &&
         m < kLongestSide && n < kLongestSide && k < kLongestSide;
}

bool is_weight_gradient(const Gemm& gemm) {
  const bool has_epilogue = gemm.bias || gemm.activation != ActivationKind::none ||
                            gemm.rotary_table || gemm.residual || gemm.norm.rstd || gemm.fp8 ||
                            gemm.odds.sums || gemm.column_sums || gemm.head_dots.dots;
  if (has_epilogue || !gemm.out || gemm.out.dtype != DType::f32) return false;
  return is_fp8(gemm.a.dtype) &&
         (gemm.layout == MatmulLayout::tt || gemm.layout == MatmulLayout::nn);
}

bool outputs_fit(const Gemm& gemm, const Recipe& recipe) {
  if (gemm.accumulate || (gemm.out && gemm.out.dtype != DType::bf16)) return false;
  if (gemm.preactivation &&
      (recipe.derivative || recipe.activation == ActivationKind::none || recipe.prescales())) {
    return false;
  }
  if (gemm.column_sums && gemm.deterministic) return false;
  if (!gemm.fp8) return static_cast<bool>(gemm.out);
  const auto fits = [&](const Tensor& copy) {
    return !copy || (copy.dtype == recipe.fp8_result() && copy.cols % 16 == 0);
  };
  return recipe.may_write_fp8() && fits(gemm.fp8.plain) && fits(gemm.fp8.transposed) &&
         (recipe.has_norm() || (gemm.fp8.plain && !gemm.fp8.transposed));
}

bool head_dots_fit(const Gemm& gemm) {
  const int64_t n = shape_of(gemm).n, heads = gemm.head_dots.dots.rows;
  return !gemm.head_dots.dots || n == heads * kBoxColumns || n == heads * kTileColumns;
}

// Each pair of columns gets the same number of clusters, and the rest would idle.
bool should_keep_b(const ProductShape& shape, const Recipe& recipe, int k_stages) {
  constexpr int kMostIdleClusters = 2;
  const int64_t tiles = ceil_div(shape.n, kTileColumns);
  return recipe.may_keep_b() && k_stages + kFewestStagesOfA <= 2 * kStages &&
         tiles % kClusterBlocks == 0 &&
         cluster_count() % (tiles / kClusterBlocks) <= kMostIdleClusters;
}

int64_t row_sum_bytes(const ProductShape& shape) {
  return round_up(shape.m, kClusterBlocks * kNormTile) * ceil_div(shape.n, kNormTile) * 4;
}

bool norm_fits(const Gemm& gemm) {
  if (!gemm.norm.rstd) return true;
  const ProductShape shape = shape_of(gemm);
  if (gemm.bias || shape.n > kMostNormTiles * kNormTile ||
      row_sum_bytes(shape) > kGemmWorkspaceBytes) {
    return false;
  }
  if (!gemm.norm.backward) return true;
  const bool sums_atomically = gemm.mix.a_scale != nullptr;
  return gemm.norm.d_x_so_far && !(sums_atomically && gemm.deterministic) &&
         gemm.residual.cols % 8 == 0 && gemm.residual.cols <= kWidestFirstColumns;
}

void add_norm(FusedArguments& args, const Gemm& gemm) {
  const RowNorm& norm = gemm.norm;
  const RowMix& mix = gemm.mix;
  args.norm = {.writes_x = static_cast<bool>(norm.x),
               .writes_mix_a = static_cast<bool>(mix.a),
               .writes_transposed = static_cast<bool>(gemm.fp8.transposed),
               .x_is_normalized = norm.x_is_normalized,
               .has_d_b_so_far = static_cast<bool>(mix.d_b_so_far),
               .epsilon = norm.epsilon,
               .rstd = norm.rstd.as<float>(),
               .first_columns = gemm.residual.as<uint16_t>(),
               .first_columns_width = static_cast<int>(gemm.residual.cols),
               .a_scale = mix.a_scale,
               .b_scale = mix.b_scale,
               .d_a_scale = mix.d_a_scale,
               .d_b_scale = mix.d_b_scale,
               .row_sums = gemm.workspace.as<uint32_t>()};
  if (gemm.fp8.transposed) args.norm.transposed = operand_map(gemm.fp8.transposed, kNormTile);
  if (norm.backward) {
    TensorMap* side = args.side;
    // The kernel always reads a fifth matrix, so `b` stands in for an absent one and is ignored.
    for (const Tensor& input :
         {norm.x, norm.d_x_so_far, mix.a, mix.b, mix.d_b_so_far ? mix.d_b_so_far : mix.b}) {
      map_boxes(side++, input, 1);
    }
    map_boxes(&args.norm.d_b, mix.d_b, 1);
  } else {
    map_boxes(args.side + 1, mix.b, 1);
    map_boxes(&args.norm.mix_a, mix.a, 1);
    map_boxes(&args.norm.x, norm.x, 1);
  }
}

Launcher find_kernel(const Gemm& gemm) {
  if (!operands_fit(gemm)) return nullptr;
  if (is_weight_gradient(gemm)) return weight_gradient;
  const ProductShape shape = shape_of(gemm);
  const Recipe recipe = recipe_of(gemm);
  if (!outputs_fit(gemm, recipe) || !norm_fits(gemm) || (gemm.bias && !recipe.takes_bias()))
    return nullptr;
  if (recipe.halves_width() && shape.n * size_of(recipe.type) % 32 != 0) return nullptr;
  if (gemm.rotary_table && (gemm.heads.length < 2 || gemm.heads.length > kLongestRotation))
    return nullptr;
  if (needs_wide_sums(gemm) || !head_dots_fit(gemm)) return nullptr;
  for (const auto find :
       {find_bf16_forward, find_bf16_backward, find_fp8_forward, find_fp8_backward, find_norm}) {
    if (const Launcher launcher = find(recipe)) return launcher;
  }
  return nullptr;
}

}  // namespace

FusedArguments fused_arguments(const Gemm& gemm, const Recipe& recipe) {
  const ProductShape shape = shape_of(gemm);
  const int product_halves = recipe.halves_width() ? 2 : 1;
  const int result_halves = recipe.doubles_width() ? 2 : 1;
  FusedArguments args{};
  args.k_stages = static_cast<int>(ceil_div(shape.k * size_of(recipe.type), kRowBytes));
  const bool keeps_b = should_keep_b(shape, recipe, args.k_stages);
  args.order = keeps_b ? TileOrder::side_by_side(shape, kTileRows, kTileColumns)
                       : TileOrder(shape, recipe.type, kTileRows, kTileColumns);
  args.ring_stages = Divisor(keeps_b ? 2 * kStages - args.k_stages : kStages);

  args.a = operand_map(gemm.a, keeps_b ? kPanelRows : kTileRows);
  Tensor b = gemm.b;
  b.rows /= product_halves;
  for (int half = 0; half < product_halves; ++half) {
    args.b[half] = operand_map(b, kPanelRows);
    b.data = b.as<char>() + b.bytes();
  }
  map_boxes(args.side, gemm.saved ? gemm.saved : gemm.residual, result_halves);
  map_boxes(args.side, gemm.head_dots.with, 1);
  map_boxes(args.preactivation, gemm.preactivation, product_halves);
  map_boxes(args.out, gemm.out, result_halves);
  map_boxes(args.fp8, gemm.fp8.plain, result_halves);

  args.m = static_cast<int>(shape.m);
  args.n = static_cast<int>(shape.n / product_halves);
  args.a_scale = gemm.a_scale;
  args.b_scale = gemm.b_scale;
  args.saved_scale = gemm.saved_scale;
  args.fp8_scale = gemm.fp8.scale;
  args.bias = gemm.bias.as<float>();
  args.column_sums = gemm.column_sums.as<float>();
  args.has_preactivation = static_cast<bool>(gemm.preactivation);
  args.has_fp8 = static_cast<bool>(gemm.fp8.plain);
  args.has_out = static_cast<bool>(gemm.out);

  args.rotary_table = gemm.rotary_table.as<float>();
  args.head_rstd = gemm.head_rstd.as<float>();
  if (gemm.rotary_table) args.length = Divisor(gemm.heads.length);
  args.rotated_heads = static_cast<int>(gemm.heads.heads + gemm.heads.kv_heads);
  args.head_norm_epsilon = gemm.head_norm_epsilon;
  args.tokens = gemm.value_embedding.tokens.as<int32_t>();
  args.value_table = gemm.value_embedding.table.as<uint16_t>();
  args.value_gates = gemm.value_embedding.gate.as<float>();
  args.value_heads = static_cast<int>(gemm.heads.kv_heads);

  args.target_scores = gemm.odds.target_scores.as<float>();
  args.odds_sums = gemm.odds.sums.as<float>();
  args.vocab = static_cast<int>(gemm.odds.vocab);
  args.cap = gemm.odds.cap;
  if (gemm.odds.cap > 0) args.inverse_cap = 1 / gemm.odds.cap;
  args.head_dots = gemm.head_dots.dots.as<float>();
  if (recipe.head_dots)
    args.dotted_head_size = static_cast<int>(shape.n / gemm.head_dots.dots.rows);
  if (recipe.has_norm()) add_norm(args, gemm);
  return args;
}

int prepare_launch(const Gemm& gemm, const TileOrder& order, cudaStream_t stream) {
  const int clusters = static_cast<int>(std::min<int64_t>(order.pairs(), cluster_count()));
  const int across = static_cast<int>(order.across());
  if (order.is_side_by_side()) return clusters / across * across;
  if (!gemm.norm.rstd) return clusters;
  const int64_t bytes = row_sum_bytes(shape_of(gemm));
  // A row's tiles wait for each other, so they must all run at once.
  if (gemm.workspace.bytes() < bytes || clusters < across) {
    fail_run("a matmul with a norm needs {} SMs and {} bytes of workspace", kClusterBlocks * across,
             bytes);
  }
  check(cudaMemsetAsync(gemm.workspace.data, 0xFF, bytes, stream), "clearing a norm's row sums");
  return clusters / across * across;
}

}  // namespace sm90

bool hopper_gemm_supports(const Gemm& gemm) { return sm90::find_kernel(gemm) != nullptr; }

void hopper_gemm(const Gemm& gemm, cudaStream_t stream) {
  const sm90::Launcher launch = sm90::find_kernel(gemm);
  if (!launch) {
    const auto [m, n, k] = shape_of(gemm);
    fail_run("no Hopper kernel computes this {} x {} x {} {} matmul and its epilogue", m, n, k,
             name_of(gemm.a.dtype));
  }
  launch(gemm, stream);
}

}  // namespace stoker::kernels
