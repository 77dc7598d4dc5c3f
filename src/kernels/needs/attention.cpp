#include "kernels/needs/attention.h"

#include "core/arithmetic.h"

namespace stoker::kernels {
namespace {
namespace portable {

const char* unsupported(const AttentionShape& shape) {
  const int64_t size = shape.head_size;
  if (size != 32 && size != 64 && size != 80 && size != 96 && size != 128 && size != 256) {
    return "portable attention takes head sizes 32, 64, 80, 96, 128 and 256";
  }
  if (shape.query_size() != size) return "portable attention takes q, k and v of one size";
  if (shape.length >= int64_t{1} << 30) return "portable attention takes lengths under 2^30";
  return nullptr;
}

// Unless it is deterministic, the backward pass also sums d_q in fp32.
int64_t workspace_bytes(const AttentionShape& shape, bool deterministic) {
  const int64_t rows = shape.batch * shape.heads * round_up(shape.length, kPortablePadding);
  return rows * (2 + (deterministic ? 0 : shape.head_size)) * int64_t{sizeof(float)};
}

}  // namespace portable

namespace cudnn {

const char* unsupported(const AttentionShape& shape) {
  if (shape.head_size % 8 != 0 || shape.head_size > 128) {
    return "cuDNN takes head sizes that are multiples of 8, up to 128";
  }
  if (shape.query_size() != shape.head_size) return "cuDNN is given q, k and v of one size only";
  return shape.length < 2 ? "cuDNN takes lengths of 2 or more" : nullptr;
}

// Memory is planned before any plan exists, so this is a bound and hungrier plans are refused:
// fp32 sums of d_q, row statistics and, for grouped heads, d_k and d_v for every query head.
int64_t workspace_bytes(const AttentionShape& shape, bool /*deterministic*/) {
  const int64_t rows = shape.batch * shape.heads * round_up(shape.length, 128);
  const int64_t channel_bytes = shape.heads == shape.kv_heads ? 4 : 8;
  return rows * (round_up(shape.head_size, 64) * channel_bytes + 16) + kCudnnSpareBytes;
}

}  // namespace cudnn
}  // namespace

const AttentionNeeds kPortableNeeds = {"portable", portable::unsupported,
                                       portable::workspace_bytes};
const AttentionNeeds kCudnnNeeds = {"cudnn", cudnn::unsupported, cudnn::workspace_bytes};

}  // namespace stoker::kernels
