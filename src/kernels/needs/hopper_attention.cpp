#include "kernels/needs/hopper_attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.h"

namespace stoker::kernels {
namespace hopper {
namespace {

// Addresses are 64-bit, but positions and tiles are counted in 32 bits.
constexpr int64_t kMostCounted = int64_t{1} << 28;

const char* unsupported(const AttentionShape& shape) {
  if (shape.head_size < 8 || shape.head_size > 256 || shape.head_size % 8 != 0) {
    return "its head sizes are the multiples of 8 up to 256";
  }
  if (shape.query_size() > shape.head_size || shape.query_size() % 8 != 0) {
    return "the size of q and k must be a multiple of 8, and at most that of v";
  }
  if (shape.batch < 1 || shape.length < 1 || shape.heads < 1 || shape.kv_heads < 1) {
    return "the batch, the length and the head counts must be positive";
  }
  if (shape.heads % shape.kv_heads != 0) return "the KV heads must divide the query heads";
  if (shape.window < 0) return "the window must not be negative";
  if (shape.length > kMostCounted ||
      ceil_div(shape.length, 64) > kMostCounted / shape.batch / shape.heads) {
    return "the batch has more than 2^28 positions or tiles";
  }
  return nullptr;
}

bool takes_ending(const AttentionShape& shape) {
  return !is_wide(shape.head_size) && shape.query_size() == shape.head_size;
}

bool casts_out(const AttentionShape& shape) { return !is_wide(shape.head_size); }

int64_t workspace_bytes(const AttentionShape& shape, bool /*deterministic*/) {
  return BackwardWorkspace(shape, backward_layout(shape)).bytes;
}

}  // namespace

Sizes sizes_of(const AttentionShape& shape) {
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  return {narrow(shape.batch),
          narrow(shape.length),
          narrow(shape.heads),
          narrow(shape.kv_heads),
          narrow(shape.heads / shape.kv_heads),
          narrow(std::min(shape.window, shape.length))};
}

BackwardLayout backward_layout(const AttentionShape& shape) {
  BackwardLayout plan{sizes_of(shape)};
  // The plan sizes the workspace, so it cannot ask the card. Other counts only cost a little
  // time.
  constexpr int kBlocks = 132;
  const int steps_between_starts = 2;
  const int rows = query_tile_rows(shape.head_size);
  plan.query_tiles = ceil_div(plan.sizes.length, rows);
  if (is_wide(shape.head_size)) return plan;  // no sums of dQ pass between blocks
  plan.key_tiles = ceil_div(plan.sizes.length, kKeyTile);
  plan.units = plan.sizes.batch * plan.sizes.kv_heads;
  // With a narrow window, neighbouring tiles share queries only if they go head by head.
  const bool is_narrow = plan.sizes.window < plan.sizes.length / 4;
  plan.inner_heads = is_narrow ? 1 : plan.sizes.group;

  const double reach =
      plan.sizes.window * (1 - 0.5 * plan.sizes.window / plan.sizes.length) + 0.5 * kKeyTile;
  const double steps = reach / rows * plan.sizes.group;
  const double wanted = 1.4 * steps_between_starts * kBlocks / steps;
  // More lanes wait less and crowd L2 more. Rounding down wins, except where there are very few.
  const int rounded = wanted < 4 ? std::lround(wanted) : std::bit_floor<unsigned>(wanted);
  // A narrow window staggers a unit's tiles by itself.
  constexpr int kMostNarrowLanes = 32;
  plan.lanes = std::clamp(is_narrow ? std::min(rounded, kMostNarrowLanes) : rounded, 1, plan.units);
  plan.slots = std::min<int64_t>(
      plan.units, plan.lanes * (1 + ceil_div(kBlocks, int64_t{plan.lanes} * plan.key_tiles)));
  plan.tickets = (ceil_div(plan.units, plan.lanes) + 1) * plan.key_tiles * plan.lanes;
  return plan;
}

BackwardWorkspace::BackwardWorkspace(const AttentionShape& shape, const BackwardLayout& plan) {
  const int64_t rows = plan.query_tiles * query_tile_rows(shape.head_size);
  statistics = plan.sum_halves() * kHalfValues * sizeof(float);
  counters = statistics + shape.batch * shape.heads * rows / 64 * sizeof(QueryStatistics<64>);
  bytes = counters + (plan.sum_halves() + 1) * sizeof(int);
}

}  // namespace hopper

const AttentionNeeds kHopperNeeds = {
    "hopper", hopper::unsupported, hopper::workspace_bytes, hopper::takes_ending,
    true,     hopper::casts_out};

}  // namespace stoker::kernels
