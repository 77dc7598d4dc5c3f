#pragma once

#include "kernels/sm90/gemm/boxes.cuh"

namespace stoker::kernels::sm90 {

// A GatedLookUp, for tiles of one head each. During the main loop a warp gathers its rows of the
// table into the slots that the tile's boxes will leave through, which are idle until then.
// Lane i knows the token and the gate of row i % 16 of block i / 16.
class ValueEmbedding {
 public:
  static constexpr int kAcross = kTileColumns / kBoxColumns;
  using Writer = BoxWriter<kTileBlocks * kAcross>;

  __device__ void start_tile(const FusedArguments& args, int row, int column) {
    head_ = column / kTileColumns - args.rotated_heads;
    if (head_ < 0) return;
    const int64_t own_row =
        std::min(row + lane_index() / kBoxRows * kPanelRows + lane_index() % kBoxRows, args.m - 1);
    token_ = __ldg(args.tokens + own_row);
    gate_ = __ldg(args.value_gates + own_row * args.value_heads + head_);
  }

  // It waits for an early stage, by which the token has come and the last tile has left.
  __device__ void during_stage(const FusedArguments& args, int stage, const Writer& writer) const {
    if (head_ < 0 || stage != args.k_stages / 4) return;
    writer.drain();
    __syncwarp();
    const int piece = lane_index() % 8;  // of 16 bytes
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
#pragma unroll
      for (int first = 0; first < kBoxRows; first += 4) {
        const int row = first + lane_index() / 8;
        const int64_t token = __shfl_sync(0xffffffff, token_, block * kBoxRows + row);
        const uint16_t* head = args.value_table + (token * args.value_heads + head_) * kTileColumns;
#pragma unroll
        for (int box = 0; box < kAcross; ++box) {
          ptx::copy_async(
              writer.coming_slot(block * kAcross + box) + ptx::swizzled_offset(row, piece),
              head + box * kBoxColumns + piece * 8);
        }
      }
    }
  }

  // `values` are the next box that `writer` will be given.
  __device__ void add(float* values, int box, const Writer& writer) const {
    if (head_ < 0) return;
    if (box == 0) {
      ptx::wait_for_copies();
      __syncwarp();
    }
    const auto entries = load_bf16_box(writer.coming_slot(0));
    const int row = box / kAcross * kBoxRows + lane_index() / 4;
    const float gates[2] = {__shfl_sync(0xffffffff, gate_, row),
                            __shfl_sync(0xffffffff, gate_, row + 8)};
    const auto rounded = rounded_to_bf16(values);
#pragma unroll
    for (int i = 0; i < kBoxValues; ++i) values[i] = rounded[i] + gates[i / 2 % 2] * entries[i];
  }

 private:
  int head_ = -1;  // negative in the queries and keys
  int token_ = 0;
  float gate_ = 0;
};

}  // namespace stoker::kernels::sm90
