#include "train/module_file.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "core/python.h"
#include "model/captured.h"
#include "optim/captured_groups.h"

namespace stoker {

StoredModel capture_module_file(const Config& config) {
  const std::string& file = config.model.captured->settings.at("file");
  if (!is_regular_file(file)) fail_input("module.file: {} is not a file; check the path", file);
  std::string folder = std::filesystem::temp_directory_path() / "stoker-module-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    fail_run("cannot make {}: {}", folder, std::strerror(errno));
  // The model stays mapped after its file has gone.
  const std::shared_ptr<void> remover(nullptr, [&](void*) {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  });
  const std::string path = join_path(folder, "model.safetensors");
  PythonHelper({"module", file, to_toml(config), path}, "reading " + file).lines();
  StoredModel model = load_model(path);
  model.source = file;
  return model;
}

void use_captured(const StoredModel& captured, Config& config) {
  auto model = std::make_shared<CapturedModel>(*captured.shape().captured);
  model->start = [captured](const Parameter& parameter) {
    std::vector<float> values = captured.read(parameter);
    if (!all_finite(values)) {
      fail_input("{}: '{}' starts with NaN or infinity", captured.source, parameter.name);
    }
    return values;
  };
  config.model.captured = model;
  config.model.definition = captured_definition;
  config.optim.grouping = captured_group;
}

}  // namespace stoker
