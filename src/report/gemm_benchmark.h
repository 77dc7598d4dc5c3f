#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace stoker {

struct GemmBenchOptions {
  int64_t gpu = 0;
  std::string model = "autoresearch";
  double seconds = 0.3;
};

// A time of zero means that there is no such kernel for this card.
struct GemmBenchRow {
  std::string matmul, precision, epilogue;
  int64_t m = 0, n = 0, k = 0;
  double fused_ms = 0;   // ours, with the epilogue
  double cublas_ms = 0;  // the bare product
};

// Times each kind of matmul in a preset's pass, on that pass's own data, in bf16 and FP8.
void bench_gemm(const GemmBenchOptions& options,
                const std::function<void(const GemmBenchRow&)>& report);

}  // namespace stoker
