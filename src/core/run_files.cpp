#include "core/run_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>

namespace stoker {

bool is_run_summary(std::string_view file) {
  return file.find(R"("data_hash")") != std::string_view::npos;
}

std::string RunFiles::checkpoint(int64_t step) const {
  return join_path(checkpoint_folder(), fmt::format("step_{:08}.safetensors", step));
}

std::vector<std::string> RunFiles::checkpoints(int64_t after_step) const {
  if (!is_folder(checkpoint_folder())) return {};
  std::vector<int64_t> steps;
  for (const std::string& name : list_folder(checkpoint_folder())) {
    const int64_t step = std::strtoll(name.c_str() + (name.find('_') + 1), nullptr, 10);
    if (step > after_step && name == file_name(checkpoint(step))) steps.push_back(step);
  }
  std::sort(steps.begin(), steps.end(), std::greater());
  std::vector<std::string> paths;
  for (const int64_t step : steps) paths.push_back(checkpoint(step));
  return paths;
}

bool RunFiles::holds_run() const {
  if (path_exists(config()) && path_exists(metrics())) return true;
  return is_regular_file(summary()) && is_run_summary(MappedFile(summary()).bytes());
}

bool RunFiles::owns(const std::string& name) const {
  const std::array paths = {config(),          metrics(),
                            summary(),         model(),
                            tokenizer(),       join_path(folder, "tokenizer.published.json"),
                            original_config(), tensorboard_folder(),
                            wandb_folder(),    earlier_runs_folder(),
                            before_warmdown(), checkpoint_folder()};
  return std::ranges::count(paths, join_path(folder, name)) > 0;
}

}  // namespace stoker
