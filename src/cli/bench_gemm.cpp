#include <fmt/core.h>

#include <cstdio>
#include <memory>

#include "backend/gpu_tools.h"
#include "backend/machine.h"
#include "cli/commands.h"
#include "core/error.h"
#include "report/gemm_benchmark.h"

namespace stoker::cli {
namespace {

constexpr double kMostSeconds = 600;
constexpr const char* kColumns = "{:<15}{:<6}{:<23}{:<56}{:>8}{:>9}{:>13}{:>9}\n";

struct GemmOptions {
  GemmBenchOptions bench;
  bool json = false;
};

void print_row(const GemmBenchRow& row, bool json) {
  const char* absent = json ? "null" : "-";
  const auto time = [&](double ms) { return ms > 0 ? fmt::format("{:.3f}", ms) : absent; };
  const auto rate = [&](double ms) {
    const double flops = 2 * static_cast<double>(row.m * row.n * row.k);
    return ms > 0 ? fmt::format("{:.0f}", flops / ms / 1e9) : absent;
  };
  if (json) {
    fmt::print(R"({{"matmul": "{}", "precision": "{}", "m": {}, "n": {}, "k": {}, )"
               R"("epilogue": "{}", "fused_ms": {}, "fused_tflops": {}, "cublaslt_ms": {}, )"
               R"("cublaslt_tflops": {}}})"
               "\n",
               row.matmul, row.precision, row.m, row.n, row.k, row.epilogue, time(row.fused_ms),
               rate(row.fused_ms), time(row.cublas_ms), rate(row.cublas_ms));
  } else {
    fmt::print(kColumns, row.matmul, row.precision,
               fmt::format("{} x {} x {}", row.m, row.n, row.k), row.epilogue, time(row.fused_ms),
               rate(row.fused_ms), time(row.cublas_ms), rate(row.cublas_ms));
  }
  std::fflush(stdout);
}

int time_gemms(const GemmOptions& options) {
  if (!(options.bench.seconds > 0 && options.bench.seconds <= kMostSeconds)) {
    fail_input("--seconds: {} is out of range. Use a positive number up to {}",
               options.bench.seconds, kMostSeconds);
  }
  const GpuDriver driver = inspect_gpus();
  if (const std::string obstacle = gpu_obstacle(options.bench.gpu, driver); !obstacle.empty()) {
    fail_input("bench gemm needs a GPU, and {}", obstacle);
  }
  bool needs_heading = !options.json;
  bench_gemm(options.bench, [&](const GemmBenchRow& row) {
    if (needs_heading) {
      fmt::print("{}; ours includes the epilogue, cuBLASLt's is the bare product\n",
                 driver.cards[options.bench.gpu].name);
      fmt::print(kColumns, "matmul", "type", "m x n x k", "epilogue", "ours ms", "TFLOP/s",
                 "cuBLASLt ms", "TFLOP/s");
      needs_heading = false;
    }
    print_row(row, options.json);
  });
  return 0;
}

}  // namespace

void add_bench_gemm(Command bench) {
  const auto options = std::make_shared<GemmOptions>();
  Command command = bench.subcommand("gemm", "Time our fused matmuls beside cuBLASLt's");
  command.option("--model", options->bench.model,
                 "Whose shapes: autoresearch (the default), gpt2 or llama");
  command.option("--seconds", options->bench.seconds, "How long to time each kernel (0.3)");
  command.option("--device", options->bench.gpu, "The GPU's index (0)");
  command.flag("--json", options->json, "Print a JSON object a line");
  command.on_run([options] { return time_gemms(*options); });
}

}  // namespace stoker::cli
