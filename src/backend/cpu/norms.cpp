#include "backend/cpu/fp8.h"
#include "backend/cpu/kernels.h"

// Each op is a class that works on one row, so that a fused op can chain two while the row is in
// cache. A row's input and result may be the same memory.
namespace stoker::cpu {
namespace {

float scalar_or_one(Matrix scalar) { return scalar ? *scalar.data : 1; }

class NormRows {
 public:
  NormRows(Context& cpu, const op::Norm& op)
      : gain_(cpu(op.gain)),
        bias_(cpu(op.bias)),
        mean_(cpu(op.mean)),
        rstd_(cpu(op.rstd)),
        epsilon_(op.epsilon) {}

  void apply(int64_t r, const float* x, float* out, int64_t size) const {
    const auto count = static_cast<float>(size);
    const float mean = mean_ ? sum(x, size) / count : 0;
    float squares = 0;
    for (int64_t c = 0; c < size; ++c) squares += (x[c] - mean) * (x[c] - mean);
    const float rstd = 1 / std::sqrt(squares / count + epsilon_);
#pragma omp simd
    for (int64_t c = 0; c < size; ++c) out[c] = (x[c] - mean) * rstd;
    if (gain_) {
#pragma omp simd
      for (int64_t c = 0; c < size; ++c) out[c] *= gain_.data[c];
    }
    if (bias_) add(out, bias_.data, size);
    if (mean_) *mean_[r] = mean;
    if (rstd_) *rstd_[r] = rstd;
  }

 private:
  Matrix gain_, bias_, mean_, rstd_;
  float epsilon_;
};

// With n the normalised row and g = d_out * gain, d_x = rstd * (g - mean(g) - n * mean(g * n)).
// RMSNorm has no mean(g).
class NormBackwardRows {
 public:
  NormBackwardRows(Context& cpu, const op::NormBackward& op)
      : d_out_(cpu(op.d_out)),
        x_(cpu(op.x)),
        gain_(cpu(op.gain)),
        mean_(cpu(op.mean)),
        rstd_(cpu(op.rstd)),
        so_far_(cpu(op.d_x_so_far)),
        scales_(cpu(op.d_out_scales)),
        x_is_normalized_(op.x_is_normalized),
        d_gain_(cpu, op.x.rows, op.d_gain),
        d_bias_(cpu, op.x.rows, op.d_bias),
        d_x_sums_(cpu, op.x.rows, op.d_x_column_sums),
        normalized_(cpu.thread_scratch(1, op.x.cols)) {}

  void apply(int64_t r, float* d_x) const { apply(r, d_out_[r], d_x); }

  void apply(int64_t r, const float* d_out, float* d_x) const {
    const int64_t size = x_.cols;
    const float* n = x_is_normalized_ ? x_[r] : normalize(r);
    if (scales_) {
      set_scaled(d_x, *scales_[r], d_out, size);
      d_out = d_x;
    }
    if (d_bias_) add(d_bias_.share_of(r), d_out, size);
    const float* g = d_out;
    if (gain_) {
      float* d_gain = d_gain_.share_of(r);
#pragma omp simd
      for (int64_t c = 0; c < size; ++c) {
        d_gain[c] += d_out[c] * n[c];
        d_x[c] = d_out[c] * gain_.data[c];
      }
      g = d_x;
    }
    const float rstd = *rstd_[r];
    const float mean_g = mean_ ? sum(g, size) / static_cast<float>(size) : 0;
    const float mean_gn = dot(g, n, size) / static_cast<float>(size);
#pragma omp simd
    for (int64_t c = 0; c < size; ++c) d_x[c] = rstd * (g[c] - mean_g - n[c] * mean_gn);
    if (so_far_) add(d_x, so_far_[r], size);
    if (d_x_sums_) add(d_x_sums_.share_of(r), d_x, size);
  }

  void finish(const Context& cpu) const {
    d_gain_.add_to_total(cpu);
    d_bias_.add_to_total(cpu);
    d_x_sums_.add_to_total(cpu);
  }

 private:
  const float* normalize(int64_t r) const {
    const float mean = mean_ ? *mean_[r] : 0;
    const float rstd = *rstd_[r];
    const float* x = x_[r];
    float* n = normalized_.mine().data;
#pragma omp simd
    for (int64_t c = 0; c < x_.cols; ++c) n[c] = (x[c] - mean) * rstd;
    return n;
  }

  Matrix d_out_, x_, gain_, mean_, rstd_, so_far_, scales_;
  bool x_is_normalized_;
  SumOverRows d_gain_, d_bias_, d_x_sums_;
  ThreadScratch normalized_;
};

class MixRows {
 public:
  MixRows(Context& cpu, const op::Mix& op)
      : a_(cpu(op.a)), b_(cpu(op.b)), a_scale_(cpu(op.a_scale)), b_scale_(cpu(op.b_scale)) {}

  void apply(int64_t r, float* out) const { apply(r, a_[r], out, a_.cols); }

  void apply(int64_t r, const float* a, float* out, int64_t size) const {
    set_scaled(out, scalar_or_one(a_scale_), a, size);
    if (b_) add_scaled(out, scalar_or_one(b_scale_), b_[r], size);
  }

 private:
  Matrix a_, b_, a_scale_, b_scale_;
};

class MixBackwardRows {
 public:
  MixBackwardRows(Context& cpu, const op::MixBackward& op)
      : a_(cpu(op.a)),
        b_(cpu(op.b)),
        a_scale_(cpu(op.a_scale)),
        b_scale_(cpu(op.b_scale)),
        so_far_(cpu(op.d_b_so_far)),
        d_b_(cpu(op.d_b)),
        d_a_scale_(cpu, op.a.rows, op.d_a_scale),
        d_b_scale_(cpu, op.b.rows, op.d_b_scale) {}

  void apply(int64_t r, const float* d_out, float* d_a, int64_t size) const {
    if (d_a_scale_) *d_a_scale_.share_of(r) += dot(d_out, a_[r], size);
    if (d_b_scale_) *d_b_scale_.share_of(r) += dot(d_out, b_[r], size);
    set_scaled(d_b_[r], scalar_or_one(b_scale_), d_out, size);
    if (so_far_) add(d_b_[r], so_far_[r], size);
    set_scaled(d_a, scalar_or_one(a_scale_), d_out, size);
  }

  void finish(const Context& cpu) const {
    d_a_scale_.add_to_total(cpu);
    d_b_scale_.add_to_total(cpu);
  }

 private:
  Matrix a_, b_, a_scale_, b_scale_, so_far_, d_b_;
  SumOverRows d_a_scale_, d_b_scale_;
};

}  // namespace

void run(Context& cpu, const op::Norm& op) {
  const NormRows norm(cpu, op);
  const Matrix x = cpu(op.x), out = result_of(cpu, op.out, op.fp8);
  cpu.for_each_row(x.rows, [&](int64_t r) { norm.apply(r, x[r], out[r], x.cols); });
  quantize(cpu, out, op.fp8);
}

void run(Context& cpu, const op::NormBackward& op) {
  const NormBackwardRows norm(cpu, op);
  const Matrix d_x = result_of(cpu, op.d_x, op.fp8);
  cpu.for_each_row(d_x.rows, [&](int64_t r) { norm.apply(r, d_x[r]); });
  norm.finish(cpu);
  quantize(cpu, d_x, op.fp8);
}

void run(Context& cpu, const op::Mix& op) {
  const MixRows mix(cpu, op);
  const Matrix out = cpu(op.out);
  cpu.for_each_row(out.rows, [&](int64_t r) { mix.apply(r, out[r]); });
}

void run(Context& cpu, const op::MixBackward& op) {
  const MixBackwardRows mix(cpu, op);
  const Matrix d_out = cpu(op.d_out), d_a = result_of(cpu, op.d_a, op.fp8);
  cpu.for_each_row(d_a.rows, [&](int64_t r) { mix.apply(r, d_out[r], d_a[r], d_a.cols); });
  mix.finish(cpu);
  quantize(cpu, d_a, op.fp8);
}

void run(Context& cpu, const op::MixNorm& op) {
  const MixRows mix(cpu, op.mix);
  const NormRows norm(cpu, op.norm);
  const Matrix out = result_of(cpu, op.norm.out, op.norm.fp8);
  const Matrix mixed = op.mix.out ? cpu(op.mix.out) : out;
  cpu.for_each_row(out.rows, [&](int64_t r) {
    mix.apply(r, mixed[r]);
    norm.apply(r, mixed[r], out[r], out.cols);
  });
  quantize(cpu, out, op.norm.fp8);
}

void run(Context& cpu, const op::MixNormBackward& op) {
  const NormBackwardRows norm(cpu, op.norm);
  const MixBackwardRows mix(cpu, op.mix);
  const Matrix d_a = result_of(cpu, op.mix.d_a, op.mix.fp8);
  cpu.for_each_row(d_a.rows, [&](int64_t r) {
    norm.apply(r, d_a[r]);
    mix.apply(r, d_a[r], d_a[r], d_a.cols);
  });
  norm.finish(cpu);
  mix.finish(cpu);
  quantize(cpu, d_a, op.mix.fp8);
}

void run(Context& cpu, const op::MatmulNorm& op) {
  const Matrix product = run(cpu, op.matmul);
  const MixRows mix(cpu, op.mix);
  const NormRows norm(cpu, op.norm);
  const Matrix out = result_of(cpu, op.norm.out, op.norm.fp8);
  const Matrix mixed = op.mix.out ? cpu(op.mix.out) : out;
  cpu.for_each_row(out.rows, [&](int64_t r) {
    mix.apply(r, product[r], mixed[r], out.cols);
    norm.apply(r, mixed[r], out[r], out.cols);
  });
  quantize(cpu, out, op.norm.fp8);
}

void run(Context& cpu, const op::MatmulNormBackward& op) {
  const Matrix product = run(cpu, op.matmul);
  const NormBackwardRows norm(cpu, op.norm);
  const MixBackwardRows mix(cpu, op.mix);
  const Matrix out = result_of(cpu, op.result(), op.result_fp8());
  cpu.for_each_row(out.rows, [&](int64_t r) {
    norm.apply(r, product[r], out[r]);
    if (op.mix.a_scale) mix.apply(r, out[r], out[r], out.cols);
  });
  norm.finish(cpu);
  mix.finish(cpu);
  quantize(cpu, out, op.result_fp8());
}

}  // namespace stoker::cpu
