#pragma once

#include <algorithm>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "kernels/generated/arguments.h"

// How the Hopper matmuls cut matrices into tiles. The host, the code generator and the kernels all
// read this.
namespace stoker::kernels::sm90 {

inline constexpr int kClusterBlocks = 2;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kBlockThreads = 3 * kWarpgroupThreads;
inline constexpr int kSharedBytes = 227 * 1024;
inline constexpr int kRowBytes = 128;  // of an operand's tile in shared memory
inline constexpr int kPanelRows = 64;

inline constexpr int kTileBlocks = 2;  // of 64 rows, as one wgmma covers
inline constexpr int kTileRows = kTileBlocks * kPanelRows;
inline constexpr int kTileColumns = 128;
// The ring's stages. What shared memory they leave goes to the epilogues, this much to each warp.
inline constexpr int kStages = 5;
inline constexpr int kWarpBytes = 8192;
// A block that keeps b uses the same memory for that, and for a ring of at least this many of a.
inline constexpr int kFewestStagesOfA = 6;

// An epilogue reads and writes boxes of this size, each warp for itself.
inline constexpr int kBoxRows = 16;
inline constexpr int kBoxColumns = 64;
inline constexpr int kMostSideSlots = 4;

constexpr int box_bytes(DType type) { return kBoxRows * kBoxColumns * size_of(type); }

constexpr bool may_keep_b(DType type, int exchanged_sums) {
  return is_fp8(type) && exchanged_sums == 0;
}

// Where tiles post their rows' partial sums.
constexpr int64_t exchange_bytes(int64_t m, int64_t n, int sums) {
  return round_up(m, kClusterBlocks * kTileRows) * ceil_div(n, kTileColumns) * sums * 4;
}

struct TileIndex {
  int m, n;
};

// The order in which clusters take their pairs of tiles: along rows, so that a's rows come from
// DRAM once, but within a band of columns narrow enough for its part of b to stay in L2.
class TileOrder {
 public:
  TileOrder() = default;
  constexpr TileOrder(int64_t m, int64_t n, int64_t k_bytes, int tile_m, int tile_n)
      : pairs_m_(ceil_div(m, kClusterBlocks * tile_m)), pairs_n_(ceil_div(n, tile_n)) {
    constexpr int64_t kBandBytes = 8 * kMiB;
    constexpr int64_t kNarrowestBand = 2048;  // keeps the tiles in flight near a square
    const int64_t columns = std::max(kBandBytes / k_bytes, kNarrowestBand);
    const int64_t band = ceil_div(pairs_n_, ceil_div(n, columns));
    band_ = Divisor(band);
    last_band_ = Divisor((pairs_n_ - 1) % band + 1);
    band_pairs_ = Divisor(band * pairs_m_);
  }

  // An order in which a cluster's two tiles lie side by side, of an even number across. With a
  // multiple of across() clusters, each block stays with one column of tiles.
  static constexpr TileOrder side_by_side(int64_t m, int64_t n, int tile_m, int tile_n) {
    TileOrder order;
    order.pairs_m_ = ceil_div(m, tile_m);
    order.pairs_n_ = ceil_div(n, kClusterBlocks * tile_n);
    order.band_ = Divisor(order.pairs_n_);
    order.is_side_by_side_ = true;
    return order;
  }

  constexpr bool is_side_by_side() const { return is_side_by_side_; }
  constexpr uint32_t across() const { return pairs_n_; }
  constexpr uint32_t pairs() const { return pairs_m_ * pairs_n_; }

  constexpr TileIndex tile_beside(uint32_t pair, uint32_t rank) const {
    return {static_cast<int>(band_.quotient(pair)),
            static_cast<int>(band_.remainder(pair) * kClusterBlocks + rank)};
  }

  constexpr TileIndex tile(uint32_t pair, uint32_t rank) const {
    const uint32_t first_n = band_pairs_.quotient(pair) * band_.value();
    const Divisor width = first_n + band_.value() < pairs_n_ ? band_ : last_band_;
    const uint32_t within = pair - first_n * pairs_m_;
    return {static_cast<int>(width.quotient(within) * kClusterBlocks + rank),
            static_cast<int>(first_n + width.remainder(within))};
  }

 private:
  uint32_t pairs_m_ = 0, pairs_n_ = 0;
  Divisor band_, last_band_, band_pairs_;  // the first two are widths in tiles
  bool is_side_by_side_ = false;
};

struct GemmArguments {
  static constexpr int kMostMaps = 14;

  TensorMap a, b[2];
  TensorMap maps[kMostMaps];  // of what the epilogue reads and writes
  TileOrder order;
  Divisor ring_stages;
  int k_stages;
  const Fp8Scale *a_scale, *b_scale;
  uint32_t* exchange;
  BodyArguments body;
};

}  // namespace stoker::kernels::sm90
