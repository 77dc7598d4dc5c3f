// Times the `autoresearch` step as it is, and with each idea of tests/engine/ideas.h.
// Usage: ideas_benchmark SECONDS [KEY=VALUE ...]

#include <fmt/format.h>

#include "engine/ideas_by_name.h"
#include "report/step_benchmark.h"

namespace stoker {
namespace {

StepBenchmark measure(const std::string& idea, Config config, double seconds) {
  testing::apply_idea(idea, config.model, config.optim);
  Runtime runtime(config, Purpose::training);
  return benchmark_steps(config, runtime, seconds);
}

void compare(const Config& config, double seconds) {
  const double plain_ms = measure("", config, seconds).mean_ms();
  fmt::print("{:<20}{:8.1f} ms\n", "autoresearch", plain_ms);
  for (const std::string& idea : testing::kIdeas) {
    const StepBenchmark result = measure(idea, config, seconds);
    fmt::print("{:<20}{:8.1f} ms {:+6.1f}%\n", idea, result.mean_ms(),
               100 * (result.mean_ms() / plain_ms - 1));
    for (const KernelTime& kernel : result.kernels) {
      if (kernel.ms > 0.01 * plain_ms) fmt::print("{:28.1f} ms  {}\n", kernel.ms, kernel.name);
    }
  }
}

}  // namespace
}  // namespace stoker

int main(int count, char** words) try {
  std::vector<std::string> arguments(words + 1, words + count);
  const double seconds = std::stod(arguments.at(0));
  arguments[0] = "autoresearch";
  stoker::compare(stoker::Settings::from_arguments(arguments).resolve(), seconds);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\nUsage: ideas_benchmark SECONDS [KEY=VALUE ...]\n", error.what());
  return 2;
}
