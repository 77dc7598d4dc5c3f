#include "cli/sagemaker_job.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "config/settings.h"
#include "core/error.h"
#include "core/files.h"
#include "core/json.h"
#include "core/log.h"
#include "core/run_files.h"
#include "train/upload_markers.h"

namespace stoker::cli {
namespace {

constexpr int64_t kMaxJsonBytes = 1 << 20;
constexpr int kRendezvousPort = 29600;
constexpr const char* kHyperparameters = "input/config/hyperparameters.json";
constexpr const char* kResources = "input/config/resourceconfig.json";
constexpr const char* kRunFolder = "checkpoints";  // synced, and restored after an interruption

std::string job_path(std::string_view relative) {
  const char* root = std::getenv("STOKER_SAGEMAKER_ROOT");
  return join_path(root != nullptr && *root != '\0' ? root : "/opt/ml", relative);
}

Json read_object(const std::string& path) {
  Json object = parse_json(read_text_file(path, kMaxJsonBytes), path);
  if (!object.is_object()) fail_input("{} should hold one JSON object", path);
  return object;
}

// SageMaker makes every value a string, and its SDK encodes that string as JSON once more.
std::string plain_text(const Json& value) {
  if (!value.is_string()) return value.dump();
  const auto& text = value.get_ref<const std::string&>();
  if (const Json inner = Json::parse(text, nullptr, false); inner.is_string()) {
    return plain_text(inner);
  }
  if (text == "True") return "true";  // as Python's str() writes it
  if (text == "False") return "false";
  return text;
}

// The job's instances. The first holds rank 0, and with it the run's files.
struct Hosts {
  std::vector<std::string> names;
  int64_t own = 0;
  std::string interface;
};

Hosts find_hosts() {
  const std::string path = job_path(kResources);
  if (!path_exists(path)) return {};
  Json resources = read_object(path);
  Hosts hosts;
  for (const Json& name : resources["hosts"]) hosts.names.push_back(plain_text(name));
  if (hosts.names.size() < 2) return {};
  std::ranges::sort(hosts.names);
  hosts.own =
      std::ranges::find(hosts.names, plain_text(resources["current_host"])) - hosts.names.begin();
  if (hosts.own == std::ssize(hosts.names)) {
    fail_input("{}: current_host should be one of the hosts", path);
  }
  hosts.interface = plain_text(resources.value("network_interface_name", Json("")));
  return hosts;
}

// On a GPU instance, "auto" must not hide a broken driver behind hours of paid CPU time.
bool needs_gpu(const std::vector<std::string>& settings) {
  const std::string path = job_path(kResources);
  if (!path_exists(path)) return false;
  const std::string type = plain_text(read_object(path).value("current_instance_type", Json("")));
  if (!type.starts_with("ml.g") && !type.starts_with("ml.p")) return false;
  const Settings given = Settings::from_arguments(settings);
  return !given.has("train.device") ||
         given.toml().find(R"(train.device = "auto")") != std::string::npos;
}

struct Channels {
  std::string data;
  std::string init;
  std::string config;
};

// A channel is always a folder, even when the user gave SageMaker a single file.
std::optional<std::string> only_file(const std::string& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, is_upload_marker);  // the channel may be an earlier job's checkpoints
  if (names.size() != 1 || is_folder(join_path(folder, names[0]))) return std::nullopt;
  return join_path(folder, names[0]);
}

Channels find_channels() {
  const std::string root = job_path("input/data");
  Channels channels;
  for (const std::string& name : is_folder(root) ? list_folder(root) : std::vector<std::string>()) {
    const std::string folder = join_path(root, name);
    if (!is_folder(folder)) continue;  // SageMaker keeps a manifest beside each channel
    const std::optional<std::string> file = only_file(folder);
    if ((name == "train" || name == "training") && channels.data.empty()) {
      channels.data = file && !file->ends_with(".bin") ? *file : folder;
    } else if (name == "init") {
      channels.init = file.value_or(folder);
    } else if (name == "config") {
      if (!file || !file->ends_with(".toml")) fail_input("{} should hold one .toml file", folder);
      channels.config = *file;
    } else {
      fail_input(
          "the channel '{}' would go unused; put training and validation data in the channel "
          "'train', and optionally a model in 'init' and a TOML file in 'config'",
          name);
    }
  }
  if (channels.data.empty()) fail_input("the job has no data; add a channel named 'train'");
  return channels;
}

std::vector<std::string> train_command(const Hosts& hosts) {
  const Channels channels = find_channels();
  const std::string path = job_path(kHyperparameters);
  const Json hyperparameters = read_object(path);
  std::vector<std::string> command = {"train", "--data", channels.data, "--out",
                                      job_path(kRunFolder)};
  if (!hosts.names.empty()) {
    command.insert(
        command.end(),
        {fmt::format("--hosts={}", hosts.names.size()), fmt::format("--host={}", hosts.own),
         fmt::format("--rendezvous={}:{}", hosts.names.front(), kRendezvousPort)});
  }
  if (!channels.init.empty()) command.insert(command.end(), {"--init", channels.init});
  std::vector<std::string> settings;
  if (!channels.config.empty()) settings.push_back(channels.config);
  if (hyperparameters.contains("preset")) {
    const std::string preset = plain_text(hyperparameters["preset"]);
    if (!channels.config.empty()) {
      fail_input("{} has a preset and the job has a config channel; name the preset in {}", path,
                 file_name(channels.config));
    }
    if (preset.starts_with('-')) fail_input("{}: '{}' is not a preset", path, preset);
    settings.push_back(preset);
  }
  for (const auto& [key, value] : hyperparameters.items()) {
    if (key == "preset" || key.starts_with("sagemaker_") || key.starts_with("_tuning_")) continue;
    if (key == "gpus") {
      command.push_back("--gpus=" + plain_text(value));
      continue;
    }
    if (key.find('.') == std::string::npos || !std::isalpha(static_cast<uint8_t>(key[0]))) {
      fail_input("{}: '{}' is not 'preset', 'gpus' or a config key such as model.layers", path,
                 key);
    }
    settings.push_back(key + "=" + plain_text(value));
  }
  if (needs_gpu(settings)) settings.emplace_back("train.device=cuda");
  command.insert(command.end(), settings.begin(), settings.end());
  return command;
}

RunFiles run_files() { return {job_path(kRunFolder)}; }

// The sync keeps no order, so a summary that says "done" proves nothing about the model beside it.
// Without one, the run goes back to its last verified checkpoint and writes both again.
void set_summary_aside() {
  const std::string summary = run_files().summary();
  if (path_exists(summary) && std::rename(summary.c_str(), (summary + ".earlier").c_str()) != 0) {
    fail_run("cannot rename {}: {}", summary, std::strerror(errno));
  }
}

void copy_files(std::initializer_list<std::string> sources, std::string_view destination) {
  const std::string folder = job_path(destination);
  make_folder(folder);
  for (const std::string& source : sources) {
    if (!is_regular_file(source)) continue;
    write_file(join_path(folder, file_name(source)), MappedFile(source).bytes());
  }
}

void publish_model() {
  const RunFiles run = run_files();
  copy_files({run.model(), run.config(), run.tokenizer()}, "model");
}

void publish_metrics() {
  const RunFiles run = run_files();
  copy_files({run.config(), run.metrics(), run.summary()}, "output/data");
}

void publish_failure(std::string_view reason) {
  try {
    make_folder(job_path("output"));
    write_file(job_path("output/failure"), reason);
    if (find_hosts().own == 0) publish_metrics();
  } catch (const std::exception& error) {  // it must not hide the failure that came first
    note("warning: {}", error.what());
  }
}

}  // namespace

bool is_sagemaker_job(const std::vector<std::string>& arguments) {
  return arguments.size() == 1 && arguments[0] == "train" &&
         path_exists(job_path(kHyperparameters));
}

int run_sagemaker_job(const CommandRunner& run) {
  try {
    const Hosts hosts = find_hosts();
    const std::vector<std::string> command = train_command(hosts);
    if (!hosts.interface.empty()) setenv("NCCL_SOCKET_IFNAME", hosts.interface.c_str(), 0);
    if (hosts.own != 0) return run(command);
    set_summary_aside();
    const int status = run(command);
    if (status == 0) {
      publish_model();
    } else if (status < 128) {  // above that, it saved on a signal and can resume
      publish_failure(fmt::format("stoker train exited with status {}; see the log", status));
    }
    publish_metrics();
    return status;
  } catch (const std::exception& error) {
    publish_failure(error.what());
    throw;
  }
}

}  // namespace stoker::cli
