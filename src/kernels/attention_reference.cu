// Attention as the formulas state it: a warp owns one query or one key and visits its partners one
// at a time. With `rounded`, every intermediate that unfused bf16 code stores is rounded to bf16.
#include <cuda_bf16.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <sstream>

#include "core/arithmetic.h"
#include "kernels/attention_reference.h"
#include "kernels/device_buffer.h"

namespace stoker::kernels {
namespace {

constexpr int kLanes = 32;
constexpr int kChannelsPerLane = 8;
constexpr int kThreads = 128;
constexpr double kErrorFloor = 1e-4;
constexpr double kLogSumExpTolerance = 2e-3;

// Contiguous (batch, head, position[, channel]) arrays.
struct Results {
  float *out, *d_q, *d_k, *d_v, *log_sum_exp, *mean_d_probability;
  int64_t key_size;  // the channels of d_q and d_k
  bool rounded;

  __device__ float stored(float value) const {
    return rounded ? __bfloat162float(__float2bfloat16(value)) : value;
  }
};

struct Place {
  int64_t batch, head, position;
};

__host__ __device__ Place place_of(int64_t row, int64_t heads, int64_t length) {
  return {row / length / heads, row / length % heads, row % length};
}

__device__ float element(const HeadTensor& tensor, const Place& at, int64_t channel) {
  const int64_t offset = at.batch * tensor.batch_stride + at.position * tensor.position_stride +
                         at.head * tensor.head_stride + channel;
  return __bfloat162float(static_cast<const __nv_bfloat16*>(tensor.data)[offset]);
}

template <typename T>
__device__ T warp_total(T value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

// One head's channels, spread over a warp.
struct Vector {
  float part[kChannelsPerLane] = {};

  Vector() = default;
  __device__ Vector(const HeadTensor& tensor, const Place& at, int64_t size) {
    for (int i = 0; i < kChannelsPerLane; ++i) {
      if (channel(i) < size) part[i] = element(tensor, at, channel(i));
    }
  }

  __device__ static int channel(int i) {
    return i * kLanes + static_cast<int>(threadIdx.x) % kLanes;
  }

  __device__ float dot(const Vector& other) const {
    float sum = 0;
    for (int i = 0; i < kChannelsPerLane; ++i) sum += part[i] * other.part[i];
    return warp_total(sum);
  }

  __device__ void add(float weight, const Vector& other) {
    for (int i = 0; i < kChannelsPerLane; ++i) part[i] += weight * other.part[i];
  }

  __device__ void store(const Results& results, float* array, int64_t row, int64_t size) const {
    for (int i = 0; i < kChannelsPerLane; ++i) {
      if (channel(i) < size) array[row * size + channel(i)] = results.stored(part[i]);
    }
  }
};

__device__ int64_t earliest_key(const AttentionForward& f, const Place& query) {
  const int64_t start =
      f.document_start ? f.document_start[query.batch * f.shape.length + query.position] : 0;
  return max(start, query.position - f.shape.window);
}

__device__ int64_t warp_index() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes; }

__global__ void query_kernel(AttentionBackward b, Results r) {
  const AttentionForward& f = b.forward;
  const AttentionShape& s = f.shape;
  const int64_t row = warp_index();
  const Place at = place_of(row, s.heads, s.length);
  if (at.batch >= s.batch) return;
  const Vector q(f.q, at, r.key_size);
  const Vector d_out(b.d_out, at, s.head_size);
  const Place first = {at.batch, at.head / (s.heads / s.kv_heads), earliest_key(f, at)};

  float largest = -INFINITY;
  float total = 0;
  for (Place key = first; key.position <= at.position; ++key.position) {
    const float score = r.stored(f.scale * q.dot({f.k, key, r.key_size}));
    const float next = fmaxf(largest, score);
    total = total * expf(largest - next) + expf(score - next);
    largest = next;
  }
  const float log_sum_exp = largest + logf(total);
  const auto probability = [&](const Vector& k) {
    return r.stored(expf(r.stored(f.scale * q.dot(k)) - log_sum_exp));
  };

  Vector out;
  float mean = 0;
  for (Place key = first; key.position <= at.position; ++key.position) {
    const Vector v(f.v, key, s.head_size);
    const float p = probability({f.k, key, r.key_size});
    out.add(p, v);
    mean += p * r.stored(d_out.dot(v));
  }

  Vector d_q;
  for (Place key = first; key.position <= at.position; ++key.position) {
    const Vector k(f.k, key, r.key_size);
    const float d_p = r.stored(d_out.dot({f.v, key, s.head_size}));
    d_q.add(f.scale * r.stored(probability(k) * (d_p - mean)), k);
  }
  out.store(r, r.out, row, s.head_size);
  d_q.store(r, r.d_q, row, r.key_size);
  r.log_sum_exp[row] = log_sum_exp;
  r.mean_d_probability[row] = mean;
}

__global__ void key_kernel(AttentionBackward b, Results r) {
  const AttentionForward& f = b.forward;
  const AttentionShape& s = f.shape;
  const int64_t row = warp_index();
  const Place at = place_of(row, s.kv_heads, s.length);
  if (at.batch >= s.batch) return;
  const Vector k(f.k, at, r.key_size);
  const Vector v(f.v, at, s.head_size);
  const int64_t group = s.heads / s.kv_heads;

  Vector d_k;
  Vector d_v;
  for (int64_t head = at.head * group; head < (at.head + 1) * group; ++head) {
    for (Place query = {at.batch, head, at.position};
         query.position < s.length && earliest_key(f, query) <= at.position; ++query.position) {
      const int64_t query_row = (at.batch * s.heads + head) * s.length + query.position;
      const Vector q(f.q, query, r.key_size);
      const Vector d_out(b.d_out, query, s.head_size);
      const float p = r.stored(expf(r.stored(f.scale * q.dot(k)) - r.log_sum_exp[query_row]));
      const float d_p = r.stored(d_out.dot(v));
      d_v.add(p, d_out);
      d_k.add(f.scale * r.stored(p * (d_p - r.mean_d_probability[query_row])), q);
    }
  }
  d_k.store(r, r.d_k, row, r.key_size);
  d_v.store(r, r.d_v, row, s.head_size);
}

// A tensor to compare with the truth: `values` if present, else the bf16 `tensor`.
struct Candidate {
  const float* values;
  HeadTensor tensor;
  int64_t heads, length, channels, size;
};

struct Errors {
  unsigned long long worst = 0;  // the error's bits above the low 32 bits of its index
  unsigned long long first_wrong = ~0ULL;
  unsigned long long wrong = 0;
  double sum_of_squares = 0;

  double largest() const { return std::bit_cast<float>(static_cast<uint32_t>(worst >> 32)); }
};

__global__ void error_kernel(Candidate c, const float* truth, float limit, Errors* total) {
  Errors own;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < c.size;
       i += int64_t{gridDim.x} * kThreads) {
    const float value =
        c.values ? c.values[i]
                 : element(c.tensor, place_of(i / c.channels, c.heads, c.length), i % c.channels);
    const float error = isfinite(value - truth[i]) ? fabsf(value - truth[i]) : INFINITY;
    const auto index = static_cast<unsigned long long>(i);
    own.worst = max(own.worst, __float_as_uint(error) * (1ULL << 32) + (index & 0xFFFFFFFF));
    own.sum_of_squares += error * error;
    if (error > limit && own.wrong++ == 0) own.first_wrong = index;
  }
  const double sum_of_squares = warp_total(own.sum_of_squares);
  if (threadIdx.x % kLanes == 0) atomicAdd(&total->sum_of_squares, sum_of_squares);
  if (own.worst > total->worst) atomicMax(&total->worst, own.worst);
  if (own.wrong == 0) return;
  atomicMin(&total->first_wrong, own.first_wrong);
  atomicAdd(&total->wrong, own.wrong);
}

class Judge {
 public:
  explicit Judge(const AttentionBackward& results)
      : results_(results),
        shape_(results.forward.shape),
        query_rows_(shape_.batch * shape_.heads * shape_.length),
        key_rows_(shape_.batch * shape_.kv_heads * shape_.length),
        floats_((query_rows_ + key_rows_) * (shape_.query_size() + shape_.head_size) +
                2 * query_rows_),
        memory_(2 * floats_ * int64_t{sizeof(float)} + int64_t{sizeof(Errors)}) {}

  AttentionVerdict verdict() {
    const Results truth = compute(false);
    const Results plain = compute(true);
    weigh("out", results_.forward.out, shape_.heads, shape_.head_size, truth.out, plain.out);
    weigh("d_q", results_.d_q, shape_.heads, truth.key_size, truth.d_q, plain.d_q);
    weigh("d_k", results_.d_k, shape_.kv_heads, truth.key_size, truth.d_k, plain.d_k);
    weigh("d_v", results_.d_v, shape_.kv_heads, shape_.head_size, truth.d_v, plain.d_v);
    require("log_sum_exp",
            {results_.forward.log_sum_exp, {}, shape_.heads, shape_.length, 1, query_rows_},
            truth.log_sum_exp, kLogSumExpTolerance, kLogSumExpTolerance);
    return {faults_.str(), worst_ratio_, memory_.bytes()};
  }

 private:
  Results compute(bool rounded) const {
    Results r{.out = memory_.as<float>() + (rounded ? floats_ : 0),
              .key_size = shape_.query_size(),
              .rounded = rounded};
    r.d_q = r.out + query_rows_ * shape_.head_size;
    r.d_k = r.d_q + query_rows_ * r.key_size;
    r.d_v = r.d_k + key_rows_ * r.key_size;
    r.log_sum_exp = r.d_v + key_rows_ * shape_.head_size;
    r.mean_d_probability = r.log_sum_exp + query_rows_;
    query_kernel<<<ceil_div(query_rows_ * kLanes, kThreads), kThreads>>>(results_, r);
    key_kernel<<<ceil_div(key_rows_ * kLanes, kThreads), kThreads>>>(results_, r);
    check_launch("reference attention");
    return r;
  }

  Errors measure(const Candidate& candidate, const float* truth, double limit) const {
    auto* total = reinterpret_cast<Errors*>(memory_.as<float>() + 2 * floats_);
    Errors errors;
    check(cudaMemcpy(total, &errors, sizeof errors, cudaMemcpyHostToDevice), "reference attention");
    const int64_t blocks = std::min<int64_t>(ceil_div(candidate.size, kThreads), 2048);
    error_kernel<<<blocks, kThreads>>>(candidate, truth, static_cast<float>(limit), total);
    check_launch("comparing attention results");
    check(cudaMemcpy(&errors, total, sizeof errors, cudaMemcpyDeviceToHost), "reference attention");
    return errors;
  }

  static double root_mean_square(const Errors& errors, const Candidate& candidate) {
    return std::sqrt(errors.sum_of_squares / static_cast<double>(candidate.size));
  }

  void weigh(const char* name, const HeadTensor& tensor, int64_t heads, int64_t channels,
             const float* truth, const float* plain) {
    const int64_t size = shape_.batch * heads * shape_.length * channels;
    Candidate candidate = {plain, tensor, heads, shape_.length, channels, size};
    const Errors usual = measure(candidate, truth, INFINITY);
    candidate.values = nullptr;
    require(name, candidate, truth, 2 * usual.largest() + kErrorFloor,
            2 * root_mean_square(usual, candidate) + kErrorFloor);
  }

  void require(const char* name, const Candidate& candidate, const float* truth, double limit,
               double rms_limit) {
    const Errors errors = measure(candidate, truth, limit);
    const double rms = root_mean_square(errors, candidate);
    const double ratio = std::max(errors.largest() / limit, rms / rms_limit);
    worst_ratio_ = std::max(worst_ratio_, ratio);
    if (ratio <= 1) return;
    faults_ << name << ": largest error " << errors.largest() << " (allowed " << limit << ") at ";
    describe(errors.worst & 0xFFFFFFFF, candidate);
    faults_ << "; rms " << rms << " (allowed " << rms_limit << ")";
    if (errors.wrong > 0) {
      faults_ << "; " << errors.wrong << " of " << candidate.size << " wrong, the first at ";
      describe(errors.first_wrong, candidate);
    }
    faults_ << "\n";
  }

  void describe(uint64_t index, const Candidate& c) {
    const Place at = place_of(static_cast<int64_t>(index) / c.channels, c.heads, c.length);
    faults_ << "batch " << at.batch << " head " << at.head << " position " << at.position
            << " channel " << index % c.channels;
  }

  const AttentionBackward& results_;
  const AttentionShape& shape_;
  int64_t query_rows_, key_rows_, floats_;
  DeviceBuffer memory_;
  std::ostringstream faults_;
  double worst_ratio_ = 0;
};

}  // namespace

AttentionVerdict judge_attention(const AttentionBackward& results) {
  return Judge(results).verdict();
}

}  // namespace stoker::kernels
