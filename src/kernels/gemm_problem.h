#pragma once

#include <string>
#include <vector>

#include "kernels/device_buffer.h"
#include "kernels/gemm.h"

namespace stoker::kernels {

// A matmul and its epilogue, in words.
struct GemmCase {
  ProductShape shape;
  MatmulLayout layout = MatmulLayout::nt;
  DType type = DType::bf16;  // of a
  DType out = DType::bf16;   // f32, bf16, or the type of an FP8 output
  bool bias = false;
  ActivationKind activation = ActivationKind::none;
  bool derivative = false;
  HeadLayout heads;  // with a head size, the product is rotated
  bool head_norm = false;
  bool value_embedding = false;
  bool residual = false;
  bool norm = false;  // with `derivative`, its gradient
  bool mix = false;
  int64_t odds_vocab = 0;  // with one, the product becomes softmax odds
  float odds_cap = 0;
  bool column_sums = false;
  int64_t dotted_head_size = 0;  // with one, head dots are taken
  bool accumulate = false;
  bool deterministic = false;
  bool has_tiny_terms = false;

  // Such as "bias + gelu".
  std::string epilogue() const;
};

// Random inputs and poisoned outputs for a case, on the current device. Each tensor is followed by
// kGuardBytes of poison, so that a test can see a write past its end.
class GemmProblem {
 public:
  static constexpr int64_t kGuardBytes = 4096;

  explicit GemmProblem(const GemmCase& spec);

  const Gemm& gemm() const { return gemm_; }

 private:
  enum class Draw : uint8_t { normal, weight, relu_squared, positive };

  Tensor allocate(DType type, int64_t rows, int64_t cols);
  Tensor random(DType type, int64_t rows, int64_t cols, Draw draw = Draw::normal);
  Fp8Scale* scale(float value);
  void add_activation(const GemmCase& spec);
  void add_value_embedding(const GemmCase& spec);
  void add_norm(const GemmCase& spec);
  void add_outputs(const GemmCase& spec);

  std::vector<DeviceBuffer> buffers_;
  Gemm gemm_;
};

}  // namespace stoker::kernels
