#include <cuda_bf16.h>

#include "core/arithmetic.h"
#include "kernels/portable/ops/convert.h"

namespace stoker::kernels {
namespace {

constexpr int kConvertThreads = 256;
constexpr int kQuadsInFlight = 4;
constexpr int kPerBlock = kConvertThreads * kQuadsInFlight * 4;

struct Stretch {
  const void* from;
  void* to;
  int64_t count;
  unsigned end_block;
  bool from_bf16, to_bf16, is_aligned;
};

struct Stretches {
  Stretch members[kMostConversions];
};

struct alignas(8) Bf16Quad {
  __nv_bfloat162 low, high;
};

__device__ __forceinline__ float4 load_quad(const Stretch& one, int64_t quad) {
  if (one.from == nullptr) return {};
  if (!one.from_bf16) return static_cast<const float4*>(one.from)[quad];
  const Bf16Quad packed = static_cast<const Bf16Quad*>(one.from)[quad];
  const float2 low = __bfloat1622float2(packed.low), high = __bfloat1622float2(packed.high);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ void store_quad(const Stretch& one, int64_t quad, float4 x) {
  if (one.to_bf16) {
    static_cast<Bf16Quad*>(one.to)[quad] = {__floats2bfloat162_rn(x.x, x.y),
                                            __floats2bfloat162_rn(x.z, x.w)};
  } else {
    static_cast<float4*>(one.to)[quad] = x;
  }
}

__device__ __forceinline__ void convert_one(const Stretch& one, int64_t index, float factor) {
  const float x = one.from == nullptr ? 0
                  : one.from_bf16
                      ? __bfloat162float(static_cast<const __nv_bfloat16*>(one.from)[index])
                      : static_cast<const float*>(one.from)[index];
  if (one.to_bf16) {
    static_cast<__nv_bfloat16*>(one.to)[index] = __float2bfloat16(x * factor);
  } else {
    static_cast<float*>(one.to)[index] = x * factor;
  }
}

// A block takes 4,096 neighbouring elements of one member. Bound by memory.
__global__ void __launch_bounds__(kConvertThreads)
    convert_kernel(const __grid_constant__ Stretches all, int count, const float* given_factor) {
  int member = 0;
  for (int last = count - 1; member < last;) {
    const int middle = (member + last) / 2;
    if (blockIdx.x < all.members[middle].end_block) {
      last = middle;
    } else {
      member = middle + 1;
    }
  }
  const Stretch one = all.members[member];
  const float factor = given_factor != nullptr ? *given_factor : 1;
  if (factor == 1 && one.from == one.to) return;

  const unsigned first_block = member == 0 ? 0 : all.members[member - 1].end_block;
  const int64_t first = int64_t{blockIdx.x - first_block} * kPerBlock;
  if (!one.is_aligned || first + kPerBlock > one.count) {
    const int64_t end = min(first + kPerBlock, one.count);
    for (int64_t i = first + threadIdx.x; i < end; i += kConvertThreads) {
      convert_one(one, i, factor);
    }
    return;
  }
  const int64_t quad = first / 4 + threadIdx.x;
  float4 values[kQuadsInFlight];
#pragma unroll
  for (int i = 0; i < kQuadsInFlight; ++i) values[i] = load_quad(one, quad + i * kConvertThreads);
#pragma unroll
  for (int i = 0; i < kQuadsInFlight; ++i) {
    const float4 x = values[i];
    store_quad(one, quad + i * kConvertThreads,
               {x.x * factor, x.y * factor, x.z * factor, x.w * factor});
  }
}

}  // namespace

void convert(std::span<const Conversion> members, const float* factor, cudaStream_t stream) {
  Stretches all{};
  int count = 0;
  unsigned blocks = 0;
  for (const auto& [from, to] : members) {
    blocks += static_cast<unsigned>(ceil_div(to.size(), kPerBlock));
    const auto addresses =
        reinterpret_cast<uintptr_t>(from.data) | reinterpret_cast<uintptr_t>(to.data);
    all.members[count++] = {from.data,
                            to.data,
                            to.size(),
                            blocks,
                            from.dtype == DType::bf16,
                            to.dtype == DType::bf16,
                            addresses % sizeof(float4) == 0};
  }
  if (blocks == 0) return;
  convert_kernel<<<blocks, kConvertThreads, 0, stream>>>(all, count, factor);
  check_launch("convert");
}

}  // namespace stoker::kernels
