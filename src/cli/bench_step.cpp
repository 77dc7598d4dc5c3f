#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>

#include "cli/commands.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/log.h"
#include "report/plan_report.h"
#include "report/records.h"
#include "report/step_benchmark.h"

namespace stoker::cli {
namespace {

struct BenchArguments {
  std::vector<std::string> settings;
  double seconds = 10;
  bool json = false;
};

KernelTime total_of(const std::vector<KernelTime>& kernels) {
  KernelTime total{"total"};
  for (const KernelTime& kernel : kernels) {
    total.launches += kernel.launches;
    total.ms += kernel.ms;
    total.flops += kernel.flops;
    total.bytes += kernel.bytes;
    if (kernel.floor_ms) total.floor_ms = total.floor_ms.value_or(0) + *kernel.floor_ms;
  }
  return total;
}

Figures figures_of(const StepBenchmark& result, const Config& config, const Runtime& runtime) {
  std::vector<double> sorted = result.step_ms;
  std::sort(sorted.begin(), sorted.end());
  const double speed = 1000 * static_cast<double>(config.train.batch_tokens) / result.mean_ms();
  Figures figures;
  figures.add("step_ms", result.mean_ms(), 2)
      .add("median_step_ms", sorted[sorted.size() / 2], 2)
      .add("fastest_step_ms", sorted.front(), 2)
      .add("slowest_step_ms", sorted.back(), 2)
      .add("floor_ms", total_of(result.kernels).floor_ms, 2)
      .count("steps", std::ssize(sorted))
      .add("tokens_per_second", speed, 1);
  if (const auto use = utilization(runtime.plan().flops, runtime.peaks(), speed)) {
    figures.add("mfu_percent", use->mfu_percent, 2)
        .add("mfu_dense_percent", use->mfu_dense_percent, 2)
        .add("hfu_percent", use->hfu_percent, 2);
  }
  figures.add("planned_mb", static_cast<double>(runtime.plan().peak_bytes()) / kMiB, 1);
  if (const auto taken = runtime.bytes_taken()) {
    figures.add("peak_vram_mb", static_cast<double>(*taken) / kMiB, 1);
  }
  return figures.add("first_step_seconds", result.first_step_seconds, 2)
      .add("first_loss", result.first_loss, 4)
      .add("last_loss", result.last_loss, 4);
}

std::string kernel_table(std::vector<KernelTime> kernels) {
  kernels.push_back(total_of(kernels));
  size_t width = 0;
  for (const KernelTime& kernel : kernels) width = std::max(width, kernel.name.size());
  constexpr const char* kRow = "{:<{}} {:>8} {:>9} {:>6} {:>9} {:>7} {:>8} {:>7}  {}\n";
  std::string text = fmt::format(kRow, "op", width, "launches", "ms", "share", "floor ms",
                                 "x floor", "TFLOP/s", "GB/s", "kernel");
  const auto cell = [](double value, int decimals) {
    return value > 0 && std::isfinite(value) ? fmt::format("{:.{}f}", value, decimals) : "-";
  };
  for (const KernelTime& row : kernels) {
    const double floor = row.floor_ms.value_or(0);
    const double tflops = row.flops / row.ms / 1e9;
    text += fmt::format(kRow, row.name, width, cell(row.launches, 0), cell(row.ms, 3),
                        cell(100 * row.ms / kernels.back().ms, 1) + "%", cell(floor, 3),
                        cell(row.ms / floor, 2), cell(tflops, tflops < 10 ? 3 : 0),
                        cell(row.bytes / row.ms / 1e6, 0), row.kernel);
  }
  return text;
}

std::vector<JsonObject> kernel_objects(const std::vector<KernelTime>& kernels) {
  std::vector<JsonObject> objects;
  for (const KernelTime& row : kernels) {
    objects.push_back(JsonObject()
                          .add("op", row.name)
                          .add("kernel", row.kernel)
                          .add("launches", std::llround(row.launches))
                          .add("ms", row.ms)
                          .add("floor_ms", row.floor_ms)
                          .add("flops", row.flops)
                          .add("bytes", row.bytes));
  }
  return objects;
}

int bench_step(const BenchArguments& arguments) {
  if (!(arguments.seconds > 0)) fail_input("--seconds must be above 0");
  const Config config = Settings::from_arguments(arguments.settings).resolve();
  Runtime runtime(config, Purpose::training);
  log_line(plan_overview(runtime.plan(), runtime.target(), runtime.device().name()));
  const StepBenchmark result = benchmark_steps(config, runtime, arguments.seconds);
  const Figures figures = figures_of(result, config, runtime);
  if (!arguments.json) {
    std::printf("%s---\n%s", kernel_table(result.kernels).c_str(), figures.lines().c_str());
    return 0;
  }
  JsonObject object = figures.json();
  object.add("preset", config.preset).add("device", runtime.device().name());
  add_plan_facts(runtime.plan(), runtime.target(), object);
  runtime.add_choice_facts(object);
  std::puts(object.add("by_kernel", kernel_objects(result.kernels)).line().c_str());
  return 0;
}

}  // namespace

void add_bench_step(Command bench) {
  const auto arguments = std::make_shared<BenchArguments>();
  Command command = bench.subcommand("step", "Time training steps, and each kernel in them");
  command.option("settings", arguments->settings, kSettingsHelp);
  command.option("--seconds", arguments->seconds, "How long to keep the device busy (10)");
  command.flag("--json", arguments->json, "Print one JSON object");
  command.on_run([arguments] { return bench_step(*arguments); });
}

}  // namespace stoker::cli
