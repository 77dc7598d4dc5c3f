// FP8 weight gradients: a small fp32 result from a very long sum over tokens.
//
// A job is one tile, 128 by up to 256, and one slice of the tokens, so that every SM has work;
// slices meet by atomic addition. One warpgroup loads, and two each multiply 64 rows. The tensor
// cores bound it.
//
// wgmma reads FP8 from shared memory only with k along the rows. The first operand is therefore
// left token-major and transposed on its way through registers, so it needs no transposed copy.

#include <algorithm>

#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/stmatrix.cuh"
#include "kernels/sm90/gemm/launching.h"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace stoker::kernels {
namespace sm90 {
namespace {

constexpr int kTileM = 128;
constexpr int kStageTokens = kRowBytes;
constexpr int kRunStages = 16;  // summed by the tensor cores before LeadingBits takes over

// Each block of a cluster brings half of b.
template <int kTileN>
using Ring = StageRing<kTileM, kTileN, kTileN == 256 ? 4 : 5, kTileN / kClusterBlocks>;

struct Arguments {
  TensorMap a, b;
  TileOrder order;
  int m, n, k_stages, slices;
  const Fp8Scale *a_scale, *b_scale;
  float* out;
  int64_t slice_stride;  // zero when all slices add into one matrix
  bool transpose_out;
};

struct Job {
  int row, column, slice, first_stage, stages;
};

template <int kTileN, typename Work>
__device__ __forceinline__ void for_each_job(const Arguments& args, Work work) {
  const uint32_t pairs = args.order.pairs();
  for (uint32_t job = blockIdx.x / kClusterBlocks; job < pairs * args.slices;
       job += gridDim.x / kClusterBlocks) {
    const int slice = job / pairs;
    const TileIndex tile = args.order.tile(job % pairs, ptx::cluster_rank());
    const int each = args.k_stages / args.slices, longer = args.k_stages % args.slices;
    work(Job{tile.m * kTileM, tile.n * kTileN, slice, slice * each + min(slice, longer),
             each + (slice < longer)});
  }
}

// Reads a warp's 16 channels of 32 tokens as a wgmma operand. ldmatrix transposes 16-bit units, so
// a lane gets two channels of two tokens from each matrix, and sorts the bytes of two matrices by
// channel. Accumulator rows r and r + 8 thus stand for channels 2 r and 2 r + 1.
class TransposingLoader {
 public:
  __device__ explicit TransposingLoader(int warp) {
    // Lanes with lane % 4 == q need tokens 4 q ... 4 q + 3. For q > 1 the two matrices swap their
    // shares, which puts each matrix's eight rows in different banks.
    const int matrix = lane_index() / 8, row = lane_index() % 8;
    const int token = matrix / 2 * 16 + row / 2 * 4 + (matrix % 2 ^ row / 4) * 2 + row % 2;
    offset_ = ptx::swizzled_offset(token, warp);
    even_channel_ = lane_index() % 4 > 1 ? 0x2064 : 0x6420;
  }

  __device__ void load(uint32_t* operand, uint32_t tile, int step) const {
    const ptx::Fragment four = ptx::ldmatrix<true>(tile + step * 32 * kRowBytes + offset_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(operand[i])
          : "r"(four.matrix[i / 2 * 2]), "r"(four.matrix[i / 2 * 2 + 1]),
            "r"(even_channel_ + i % 2 * 0x1111));
    }
  }

 private:
  uint32_t offset_, even_channel_;
};

// The tensor cores keep about 14 bits of an FP8 sum, so a long one would drown its later terms.
// There are registers for only half a second copy: the leading 16 bits of each total move there,
// and the exact remainder stays behind as the start of the next run.
template <int kSums>
struct LeadingBits {
  uint32_t pairs[kSums / 2] = {};

  __device__ void add_to(float (&sums)[kSums]) const {
#pragma unroll
    for (int p = 0; p < kSums / 2; ++p) {
      sums[2 * p] += __uint_as_float(pairs[p] << 16);
      sums[2 * p + 1] += __uint_as_float(pairs[p] & 0xffff0000);
    }
  }

  __device__ void take_from(float (&sums)[kSums]) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const uint32_t bits = __float_as_uint(sums[i]);
      if (i % 2 == 0) pairs[i / 2] = __byte_perm(bits, __float_as_uint(sums[i + 1]), 0x7632);
      sums[i] -= __uint_as_float(bits & 0xffff0000);
    }
  }
};

template <DType kA, DType kB, int kSums>
__device__ __forceinline__ void sum_products(float (&sums)[kSums], Ring<2 * kSums>& ring, int warp,
                                             int stages) {
  const TransposingLoader loader(warp);
  LeadingBits<kSums> leading;
#pragma unroll
  for (float& sum : sums) sum = 0;
  // The two consumers pause at different times, so the tensor cores stay busy.
  for (int run = kRunStages / (1 + warp / 4); stages > 0; stages -= run, run = kRunStages) {
    leading.take_from(sums);
    ptx::pin_registers(sums);
#pragma unroll 1
    for (int stage = 0; stage < min(run, stages); ++stage) {
      ring.wait_until_full();
      const uint64_t b = ptx::wgmma_descriptor(ring.b());
      uint32_t operands[2][8];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        loader.load(operands[half], ring.a(), 2 * half);
        loader.load(operands[half] + 4, ring.a(), 2 * half + 1);
        ptx::pin_registers(operands[half]);
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          ptx::wgmma_fp8_rs<kA, kB>(sums, operands[half] + 4 * step,
                                    ptx::wgmma_advance(b, 64 * half + 32 * step), true);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (half == 0 && stage > 0) ring.release_previous();
      }
      ring.advance();
    }
    ptx::wgmma_wait();
    ptx::pin_registers(sums);
    ring.release_previous();
    leading.add_to(sums);
  }
}

__device__ __forceinline__ void add_pair(float* to, float first, float second) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second)
               : "memory");
}

template <int kSums>
__device__ __forceinline__ void add_tile(const Arguments& args, const Job& job, int warp,
                                         const float (&sums)[kSums]) {
  const float scale = args.a_scale->scale * args.b_scale->scale;
  const int64_t row = job.row + 16 * warp + lane_index() / 4 * 2;
  float* out = args.out + job.slice * args.slice_stride;
#pragma unroll
  for (int group = 0; group < kSums / 4; ++group) {
    const int64_t column = job.column + 8 * group + lane_index() % 4 * 2;
    const float* four = sums + 4 * group;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (args.transpose_out) {
        if (row < args.m && column + i < args.n) {
          add_pair(out + (column + i) * args.m + row, four[i] * scale, four[i + 2] * scale);
        }
      } else if (row + i < args.m && column < args.n) {
        add_pair(out + (row + i) * args.n + column, four[2 * i] * scale, four[2 * i + 1] * scale);
      }
    }
  }
}

template <DType kA, DType kB, int kTileN>
__global__ __cluster_dims__(kClusterBlocks)
    __launch_bounds__(kBlockThreads,
                      1) void weight_gradient_matmul(const __grid_constant__ Arguments args) {
  if (threadIdx.x == 0) Ring<kTileN>::init(kConsumerWarps);
  const auto produce = [&] {
    Ring<kTileN> ring;
    for_each_job<kTileN>(args, [&](const Job& job) {
#pragma unroll 1
      for (int stage = job.first_stage; stage < job.first_stage + job.stages; ++stage) {
        ring.template fill<ptx::Major::mn, ptx::Major::k>(
            args.a, args.b, job.row, job.column + ptx::cluster_rank() * kTileN / kClusterBlocks, 0,
            stage * kStageTokens);
      }
    });
  };
  const auto consume = [&](int consumer) {
    const int warp = 4 * consumer + threadIdx.x / 32 % 4;
    Ring<kTileN> ring;
    for_each_job<kTileN>(args, [&](const Job& job) {
      float sums[kTileN / 2];
      sum_products<kA, kB>(sums, ring, ptx::warp_uniform(warp), job.stages);
      add_tile(args, job, warp, sums);
    });
  };
  run_roles(produce, consume);
}

__global__ void add_slices(float* out, const float* slices, int64_t size, int count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= size) return;
  float sum = out[i];
  for (int slice = 0; slice < count; ++slice) sum += slices[slice * size + i];
  out[i] = sum;
}

// The count that ends soonest, given that each job also pays for adding its tile to the result.
int best_slice_count(int64_t pairs, int64_t stages, int64_t most) {
  constexpr int64_t kJobOverheadStages = 12;
  const int64_t clusters = cluster_count();
  const auto cost = [&](int64_t slices) {
    return ceil_div(pairs * slices, clusters) * (ceil_div(stages, slices) + kJobOverheadStages);
  };
  int best = 1;
  for (int slices = 2; slices <= std::min({most, stages, clusters}); ++slices) {
    if (cost(slices) < cost(best)) best = slices;
  }
  return best;
}

// Launches as many clusters as there are jobs, up to what the card holds at once.
void launch_persistent(void (*kernel)(Arguments), const Arguments& arguments, int64_t jobs,
                       cudaStream_t stream) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory for a matmul");
  const int64_t clusters = jobs < cluster_count() ? jobs : cluster_count();
  kernel<<<clusters * kClusterBlocks, kBlockThreads, kSharedBytes, stream>>>(arguments);
  check_launch("Hopper matmul");
}

template <int kTileN>
auto kernel_for(DType a, DType b) {
  using enum DType;
  if (a == e5m2) return weight_gradient_matmul<e5m2, e4m3, kTileN>;
  return b == e5m2 ? weight_gradient_matmul<e4m3, e5m2, kTileN>
                   : weight_gradient_matmul<e4m3, e4m3, kTileN>;
}

// The width that wastes least on the last tile. A narrow tile reads a more often, which costs about
// as much as 16 more columns would.
int best_tile_width(int64_t n) {
  return std::ranges::min({256, 192, 160}, {},
                          [&](int width) { return ceil_div(n, width) * (width + 16); });
}

}  // namespace
}  // namespace sm90

void hopper_weight_gradient(const Gemm& gemm, cudaStream_t stream) {
  using namespace sm90;
  // In the nn layout the token-major operand is b, so the kernel computes the transpose.
  const bool swap = gemm.layout == MatmulLayout::nn;
  const Tensor& a = swap ? gemm.b : gemm.a;
  const Tensor& b = swap ? gemm.a : gemm.b;
  ProductShape shape = shape_of(gemm);
  if (swap) std::swap(shape.m, shape.n);

  const int width = best_tile_width(shape.n);
  Arguments args{.a = operand_map(a, kStageTokens),
                 .b = operand_map(b, width / kClusterBlocks),
                 .order = TileOrder(shape.m, shape.n, shape.k, kTileM, width),
                 .m = static_cast<int>(shape.m),
                 .n = static_cast<int>(shape.n),
                 .k_stages = static_cast<int>(ceil_div(shape.k, kStageTokens)),
                 .a_scale = gemm.a_scale,
                 .b_scale = gemm.b_scale,
                 .out = gemm.out.as<float>(),
                 .transpose_out = swap};
  // For the same bits on every run, each slice gets a matrix of its own in the workspace.
  const int64_t most = gemm.deterministic ? gemm.workspace.bytes() / gemm.out.bytes() : INT32_MAX;
  args.slices = best_slice_count(args.order.pairs(), args.k_stages, most);
  const bool apart = gemm.deterministic && args.slices > 1;
  const auto clear = [&](void* data, int64_t bytes) {
    check(cudaMemsetAsync(data, 0, bytes, stream), "clearing a weight gradient");
  };
  if (!gemm.accumulate) clear(gemm.out.data, gemm.out.bytes());
  if (apart) {
    args.out = gemm.workspace.as<float>();
    args.slice_stride = gemm.out.size();
    clear(args.out, args.slices * gemm.out.bytes());
  }
  const auto choose = width == 256   ? kernel_for<256>
                      : width == 192 ? kernel_for<192>
                                     : kernel_for<160>;
  launch_persistent(choose(a.dtype, b.dtype), args, int64_t{args.order.pairs()} * args.slices,
                    stream);
  if (apart) {
    constexpr int kThreads = 256;
    add_slices<<<ceil_div(gemm.out.size(), kThreads), kThreads, 0, stream>>>(
        gemm.out.as<float>(), args.out, gemm.out.size(), args.slices);
    check_launch("adding a weight gradient's slices");
  }
}

}  // namespace stoker::kernels
