#pragma once

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "kernels/gemm.h"
#include "kernels/tensor_map.h"

// How the Hopper matmuls cut matrices into tiles, and describe those to the copy engine.
namespace stoker::kernels::sm90 {

inline constexpr int kClusterBlocks = 2;
inline constexpr int kRowBytes = 128;  // of an operand's tile in shared memory
inline constexpr int kPanelRows = 64;

inline int cluster_count() { return multiprocessor_count() / kClusterBlocks; }

// Boxes of `box_rows` rows of 128 bytes.
inline TensorMap operand_map(const Tensor& matrix, int box_rows) {
  const int bytes = static_cast<int>(size_of(matrix.dtype));
  return make_tensor_map(
      matrix.data, bytes,
      {{matrix.cols, 1, kRowBytes / bytes}, {matrix.rows, matrix.cols, box_rows}});
}

// Divides numbers below 2^31 by multiplying, since a GPU's division takes hundreds of cycles.
class Divisor {
 public:
  Divisor() = default;
  constexpr explicit Divisor(int64_t value)
      : value_(value),
        shift_(31 + std::bit_width(value_ - 1)),
        multiplier_(((uint64_t{1} << shift_) + value_ - 1) / value_) {}

  constexpr uint32_t value() const { return value_; }
  constexpr uint32_t quotient(uint32_t x) const { return uint64_t{x} * multiplier_ >> shift_; }
  constexpr uint32_t remainder(uint32_t x) const { return x - quotient(x) * value_; }

 private:
  uint32_t value_ = 1, shift_ = 0, multiplier_ = 1;
};

struct TileIndex {
  int m, n;
};

// The order in which clusters take their pairs of tiles: along rows, so that a's rows come from
// DRAM once, but within a band of columns narrow enough for its part of b to stay in L2.
class TileOrder {
 public:
  TileOrder() = default;
  TileOrder(const ProductShape& shape, DType type, int tile_m, int tile_n)
      : pairs_m_(ceil_div(shape.m, kClusterBlocks * tile_m)), pairs_n_(ceil_div(shape.n, tile_n)) {
    constexpr int64_t kBandBytes = 8 * kMiB;
    constexpr int64_t kNarrowestBand = 2048;  // keeps the tiles in flight near a square
    const int64_t columns = std::max(kBandBytes / (shape.k * size_of(type)), kNarrowestBand);
    const int64_t band = ceil_div(pairs_n_, ceil_div(shape.n, columns));
    band_ = Divisor(band);
    last_band_ = Divisor((pairs_n_ - 1) % band + 1);
    band_pairs_ = Divisor(band * pairs_m_);
  }

  // An order in which a cluster's two tiles lie side by side, of an even number across. With a
  // multiple of across() clusters, each block stays with one column of tiles.
  static TileOrder side_by_side(const ProductShape& shape, int tile_m, int tile_n) {
    TileOrder order;
    order.pairs_m_ = ceil_div(shape.m, tile_m);
    order.pairs_n_ = ceil_div(shape.n, kClusterBlocks * tile_n);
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

}  // namespace stoker::kernels::sm90
