#include "cli/doctor_trials.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <set>
#include <sstream>

#include "core/arithmetic.h"
#include "core/files.h"

namespace stoker::cli {
namespace {

constexpr unsigned kMostTrialSeconds = 600;

using Words = std::vector<std::string>;

Words step_trial(const std::string& preset, Words settings) {
  settings.insert(settings.begin(), {"bench", "step", preset, "--seconds=0.5"});
  return settings;
}

// Between them, the three presets use every kind of kernel.
std::vector<Words> trials_for(const Json& gpu, size_t index) {
  std::vector<Words> trials;
  const auto add_step = [&](const char* preset, const std::string& precision, const char* kernels) {
    if (precision == "fp8" && gpu["fp8"] == false) return;
    trials.push_back(
        step_trial(preset, {"train.precision=" + precision,
                            fmt::format("train.kernels={}", kernels), "train.batch_tokens=65536",
                            "train.memory_gib=16", fmt::format("train.device=cuda:{}", index)}));
  };
  for (const char* precision : {"bf16", "fp8"}) {
    for (const char* preset : {"autoresearch", "gpt2", "llama"})
      add_step(preset, precision, "auto");
    if (gpu["architecture"] == "sm_90") add_step("autoresearch", precision, "portable");
  }
  for (const char* kernel : {"attention", "gemm"}) {
    trials.push_back({"bench", kernel, "--seconds=0.03", fmt::format("--device={}", index)});
  }
  return trials;
}

// The trials' kernel cache and their output. It starts empty, so that no check is remembered.
class Scratch {
 public:
  Scratch() {
    const char* folder = std::getenv("TMPDIR");
    path_ = join_path(folder != nullptr && *folder != 0 ? folder : "/tmp", "stoker-doctor-XXXXXX");
    if (mkdtemp(path_.data()) == nullptr) {
      fail_run("cannot make {}: {}; set TMPDIR to another folder", path_, std::strerror(errno));
    }
    setenv("STOKER_CACHE", path_.c_str(), 1);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(std::string_view name) const { return join_path(path_, name); }

 private:
  std::string path_;
};

// Gives waitpid's status.
int run_self(Words words, const std::string& output, const std::string& log) {
  words.insert(words.begin(), "stoker");
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const pid_t child = fork();
  if (child < 0) fail_run("cannot start a process: {}", std::strerror(errno));
  if (child == 0) {
    dup2(creat(output.c_str(), S_IRUSR | S_IWUSR), STDOUT_FILENO);
    dup2(creat(log.c_str(), S_IRUSR | S_IWUSR), STDERR_FILENO);
    alarm(kMostTrialSeconds);
    execv("/proc/self/exe", arguments.data());
    _exit(1);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

Json problem_of(int status, const std::string& log) {
  if (status == 0) return nullptr;
  if (WIFSIGNALED(status)) {
    return WTERMSIG(status) == SIGALRM
               ? fmt::format("it did not end within {} s", kMostTrialSeconds)
               : fmt::format("it crashed ({})", strsignal(WTERMSIG(status)));
  }
  const size_t error = log.rfind("error: ");
  if (error == std::string::npos) return fmt::format("exit status {}", WEXITSTATUS(status));
  return log.substr(error, log.find('\n', error) - error);
}

Json run_trial(Words words, const Scratch& scratch) {
  words.emplace_back("--json");
  const int status = run_self(words, scratch / "output", scratch / "log");
  const std::string log = read_file(scratch / "log", 64 * kMiB);
  Json trial = {{"command", fmt::format("stoker {}", fmt::join(words, " "))},
                {"problem", problem_of(status, log)},
                {"log", log},
                {"results", Json::array()}};
  std::istringstream lines(read_file(scratch / "output", 64 * kMiB));
  for (std::string line; std::getline(lines, line);) {
    trial["results"].push_back(Json::accept(line) ? Json::parse(line) : Json(line));
  }
  return trial;
}

}  // namespace

void run_trials(const Json& gpus, const std::function<void(const Json& trial)>& report) {
  const Scratch scratch;
  std::set<std::string> tried;
  for (size_t index = 0; index < gpus.size(); ++index) {
    const Json& gpu = gpus[index];
    if (!gpu["problem"].is_null() || !tried.insert(gpu["name"]).second) continue;
    for (const Words& words : trials_for(gpu, index)) report(run_trial(words, scratch));
  }
  if (tried.empty()) report(run_trial(step_trial("tiny", {"train.device=cpu"}), scratch));
}

std::string outcome_of(const Json& trial) {
  if (!trial["problem"].is_null()) return "FAILED: " + trial["problem"].get<std::string>();
  const Json& results = trial["results"];
  if (results.size() != 1 || !results[0].contains("step_ms")) {
    return fmt::format("{} timings", results.size());
  }
  std::string text = fmt::format("{:.1f} ms a step", results[0]["step_ms"].get<double>());
  if (!results[0].contains("kernel_check")) return text;
  const Json& check = results[0]["kernel_check"];
  for (const Json& fallback : check["fallbacks"]) text += "; FAULT: " + fallback.get<std::string>();
  return check["status"] == "skipped"
             ? text + "; the kernels were not checked"
             : fmt::format("{}; {} kernels agree with the CPU", text, check["kernels"].get<int>());
}

}  // namespace stoker::cli
