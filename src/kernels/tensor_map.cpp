#include "kernels/tensor_map.h"

#include <array>
#include <string>

#include "core/error.h"
#include "kernels/driver.h"

namespace stoker::kernels {
namespace {

CUtensorMapDataType element_type(int bytes) {
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

CUtensorMapSwizzle swizzle_mode(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

TensorMap make_tensor_map(const void* data, int element_bytes,
                          std::initializer_list<TensorMapAxis> axes, int swizzle_bytes) {
  static const auto encode = STOKER_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  constexpr size_t kMaxRank = 5;
  std::array<cuuint64_t, kMaxRank> sizes{}, strides{};
  std::array<cuuint32_t, kMaxRank> box{}, steps{};
  cuuint32_t rank = 0;
  for (const TensorMapAxis& axis : axes) {
    sizes.at(rank) = axis.size;
    strides[rank] = axis.stride * element_bytes;
    box[rank] = axis.box;
    steps[rank++] = 1;
  }
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  TensorMap map;
  const CUresult status =
      encode(reinterpret_cast<CUtensorMap*>(&map), element_type(element_bytes), rank,
             const_cast<void*>(data), sizes.data(), strides.data() + 1, box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(swizzle_bytes),
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    std::string layout;
    for (const TensorMapAxis& axis : axes) {
      layout += fmt::format(" (size {}, stride {}, box {})", axis.size, axis.stride, axis.box);
    }
    fail_run(
        "TMA cannot address the tensor at {} with axes{}: driver error {}. Its start and "
        "strides must be multiples of 16 bytes",
        data, layout, static_cast<int>(status));
  }
  return map;
}

}  // namespace stoker::kernels
