#include <fmt/core.h>

#include <cstdio>
#include <memory>

#include "backend/attention_choice.h"
#include "backend/gpu_tools.h"
#include "cli/commands.h"
#include "core/error.h"
#include "core/log.h"

namespace stoker::cli {
namespace {

struct Options {
  AttentionBenchOptions bench;
  std::optional<std::string> kernel;
  bool json = false;
};

// The kernel asked for, or all that pass their trial.
std::vector<std::string> kernels_to_time(const Options& options, const GpuCard& card) {
  const KernelRequest request = {
      .heads = {2, 2, 128, 256}, .window = 256, .deterministic = options.bench.deterministic};
  std::vector<std::string> kernels;
  for (auto [kernel, obstacle, in_build] : attention_candidates(card, this_build(), request)) {
    if (options.kernel && options.kernel != kernel) continue;
    if (obstacle.empty()) obstacle = try_attention_on_gpu(options.bench.gpu, kernel, request);
    if (obstacle.empty()) {
      kernels.push_back(kernel);
    } else if (options.kernel) {
      fail_input("--kernel {} cannot run: {}", kernel, obstacle);
    } else {
      note("skipping {}: {}", kernel, obstacle);
    }
  }
  if (kernels.empty()) fail_run("no attention kernel runs on the {}", card.name);
  return kernels;
}

void print_row(const std::string& kernel, const AttentionBenchRow& row, bool json) {
  if (json) {
    fmt::print(R"({{"shape": "{}", "kernel": "{}", "forward_ms": {:.4f}, "backward_ms": {:.4f}, )"
               R"("forward_tflops": {:.1f}, "backward_tflops": {:.1f}}})"
               "\n",
               row.shape, kernel, row.forward_ms, row.backward_ms, row.forward_tflops,
               row.backward_tflops);
  } else {
    fmt::print("{:<20}{:<10}{:>11.3f}{:>9.0f}{:>13.3f}{:>9.0f}{:>10.3f}\n", row.shape, kernel,
               row.forward_ms, row.forward_tflops, row.backward_ms, row.backward_tflops,
               row.forward_ms + row.backward_ms);
  }
  std::fflush(stdout);
}

void check_options(const Options& options) {
  if (!(options.bench.seconds > 0)) {
    fail_input("--seconds: {} is no time. Use a positive number", options.bench.seconds);
  }
  if (options.kernel) require_attention_kernel("--kernel", *options.kernel);
}

int run(const Options& options) {
  check_options(options);
  const GpuDriver driver = inspect_gpus();
  if (const std::string obstacle = gpu_obstacle(options.bench.gpu, driver); !obstacle.empty()) {
    fail_input("bench attention needs a GPU, and {}", obstacle);
  }
  const GpuCard& card = driver.cards[options.bench.gpu];
  const std::vector<std::string> kernels = kernels_to_time(options, card);
  if (!options.json) {
    fmt::print("{}\n{:<20}{:<10}{:>11}{:>9}{:>13}{:>9}{:>10}\n", card.name, "shape", "kernel",
               "forward ms", "TFLOP/s", "backward ms", "TFLOP/s", "both ms");
  }
  int status = 0;
  for (const std::string& kernel : kernels) {
    bench_attention(kernel, options.bench, [&](const AttentionBenchRow& row) {
      if (row.error.empty()) {
        print_row(kernel, row, options.json);
      } else {
        note("{} failed on {}: {}", kernel, row.shape, row.error);
        status = 1;
      }
    });
  }
  return status;
}

}  // namespace

void add_bench_attention(Command bench) {
  const auto options = std::make_shared<Options>();
  Command command = bench.subcommand("attention", "Time each attention kernel on eight shapes");
  command.option("--kernel", options->kernel, "Only this one: hopper, cudnn or portable");
  command.option("--shape", options->bench.shape, "Only this one, such as gpt2 or gqa-window");
  command.option("--seconds", options->bench.seconds, "How long to time each pass (0.3)");
  command.option("--device", options->bench.gpu, "The GPU's index (0)");
  command.flag("--deterministic", options->bench.deterministic,
               "Time the repeatable backward pass");
  command.flag("--json", options->json, "Print a JSON object a line");
  command.on_run([options] { return run(*options); });
}

}  // namespace stoker::cli
