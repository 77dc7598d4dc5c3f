#include <cuda_bf16.h>

#include <cmath>

#include "core/random.h"
#include "kernels/attention_problem.h"

namespace stoker::kernels {
namespace {

constexpr int64_t kElementBytes = sizeof(__nv_bfloat16);

struct Draw {
  uint64_t seed = 0;
  int64_t first_position = 0;
  float mean = 0;
  float deviation = 1;
};

__device__ float normal_at(uint64_t seed, uint64_t index) {
  uint64_t bits = (index + 1) * 0x9E3779B97F4A7C15 + seed;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93;
  const float radius = sqrtf(-2 * logf(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
  return radius * cospif(static_cast<float>((bits >> 16) & 0xFFFFFF) * 0x1p-23F);
}

// One block a position of a batch row.
__global__ void draw_kernel(HeadTensor tensor, int64_t length, int heads, int head_size,
                            Draw draw) {
  const int64_t batch = blockIdx.x / length;
  const int64_t position = blockIdx.x % length;
  if (position < draw.first_position) return;
  auto* row = static_cast<__nv_bfloat16*>(tensor.data) + batch * tensor.batch_stride +
              position * tensor.position_stride;
  const int width = heads * head_size;
  for (int column = static_cast<int>(threadIdx.x); column < width; column += blockDim.x) {
    const float value = normal_at(draw.seed, uint64_t{blockIdx.x} * width + column);
    row[column / head_size * tensor.head_stride + column % head_size] =
        __float2bfloat16(draw.mean + draw.deviation * value);
  }
}

void fill(const HeadTensor& tensor, const AttentionShape& shape, int64_t heads, int64_t size,
          const Draw& draw) {
  draw_kernel<<<shape.batch * shape.length, 128>>>(tensor, shape.length, static_cast<int>(heads),
                                                   static_cast<int>(size), draw);
  check_launch("drawing attention inputs");
}

// The heads of `size` from `first_column` on, of a buffer that holds `columns` for each position.
HeadTensor heads_of(const DeviceBuffer& buffer, const AttentionShape& shape, int64_t columns,
                    int64_t first_column, int64_t size, bool packed) {
  const int64_t column_stride = packed ? 1 : shape.length;
  return {.data = buffer.as<__nv_bfloat16>() + first_column * column_stride,
          .batch_stride = shape.length * columns,
          .position_stride = packed ? columns : size,
          .head_stride = size * column_stride};
}

std::vector<int32_t> random_document_starts(const AttentionShape& shape, int64_t mean_length,
                                            uint64_t seed) {
  Random random(seed, "documents");
  std::vector<int32_t> starts;
  for (int64_t index = 0; index < shape.batch * shape.length; ++index) {
    const auto position = static_cast<int32_t>(index % shape.length);
    starts.push_back(position == 0 || random.below(mean_length) == 0 ? position : starts.back());
  }
  return starts;
}

}  // namespace

AttentionProblem::AttentionProblem(const AttentionKernel& kernel, const AttentionShape& shape,
                                   const AttentionProblemOptions& options)
    : kernel_(kernel) {
  const int64_t key_size = shape.query_size();
  const int64_t first_key = shape.heads * key_size;
  const int64_t first_value = first_key + shape.kv_heads * key_size;
  const int64_t qkv_columns = first_value + shape.kv_heads * shape.head_size;
  const int64_t out_columns = shape.heads * shape.head_size;
  const int64_t column_bytes = shape.batch * shape.length * kElementBytes;
  qkv_ = DeviceBuffer(qkv_columns * column_bytes);
  d_qkv_ = DeviceBuffer(qkv_columns * column_bytes);
  out_ = DeviceBuffer(out_columns * column_bytes);
  d_out_ = DeviceBuffer(out_columns * column_bytes);
  log_sum_exp_ = DeviceBuffer(shape.batch * shape.heads * shape.length * int64_t{sizeof(float)});
  workspace_ = DeviceBuffer(kernel.workspace_bytes(shape, options.deterministic));
  if (options.mean_document_length > 0) {
    document_start_ =
        DeviceBuffer(random_document_starts(shape, options.mean_document_length, options.seed));
  }

  const auto part = [&](const DeviceBuffer& buffer, int64_t first_column, int64_t size) {
    return heads_of(buffer, shape, qkv_columns, first_column, size, options.packed);
  };
  const auto whole = [&](const DeviceBuffer& buffer) {
    return heads_of(buffer, shape, out_columns, 0, shape.head_size, options.packed);
  };
  arguments_ = {.forward = {.shape = shape,
                            .scale = 1 / std::sqrt(static_cast<float>(key_size)),
                            .q = part(qkv_, 0, key_size),
                            .k = part(qkv_, first_key, key_size),
                            .v = part(qkv_, first_value, shape.head_size),
                            .out = whole(out_),
                            .log_sum_exp = log_sum_exp_.as<float>(),
                            .document_start = document_start_.as<int32_t>()},
                .d_out = whole(d_out_),
                .d_q = part(d_qkv_, 0, key_size),
                .d_k = part(d_qkv_, first_key, key_size),
                .d_v = part(d_qkv_, first_value, shape.head_size),
                .workspace = workspace_.data(),
                .deterministic = options.deterministic};
  redraw_from(0, options.seed);
  fill(arguments_.d_out, shape, shape.heads, shape.head_size,
       {.seed = Random(options.seed, "d_out").next()});
}

void AttentionProblem::run() const {
  forward();
  backward();
  check(cudaDeviceSynchronize(), kernel_.name);
}

void AttentionProblem::redraw_from(int64_t position, uint64_t seed) const {
  const AttentionForward& inputs = arguments_.forward;
  const AttentionShape& shape = inputs.shape;
  Random seeds(seed, "qkv");
  fill(inputs.q, shape, shape.heads, shape.query_size(), {seeds.next(), position});
  fill(inputs.k, shape, shape.kv_heads, shape.query_size(), {seeds.next(), position});
  fill(inputs.v, shape, shape.kv_heads, shape.head_size, {seeds.next(), position});
}

void AttentionProblem::redraw_with_scores_near(float score) const {
  const AttentionForward& inputs = arguments_.forward;
  const AttentionShape& shape = inputs.shape;
  const float mean = std::sqrt(-score / inputs.scale / static_cast<float>(shape.query_size()));
  Random seeds(0, "opposed");
  fill(inputs.q, shape, shape.heads, shape.query_size(), {seeds.next(), 0, mean, 0.25F});
  fill(inputs.k, shape, shape.kv_heads, shape.query_size(), {seeds.next(), 0, -mean, 0.25F});
}

int64_t AttentionProblem::device_bytes() const {
  return qkv_.bytes() + d_qkv_.bytes() + out_.bytes() + d_out_.bytes() + log_sum_exp_.bytes() +
         document_start_.bytes() + workspace_.bytes();
}

}  // namespace stoker::kernels
