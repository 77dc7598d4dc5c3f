#include "data/prepare/own_files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "core/files.h"
#include "core/run_files.h"
#include "data/file_kinds.h"

namespace stoker {
namespace {

// The log of `prepare`, `train` or `sweep` has both parts of one of these near its start.
constexpr std::array<std::string_view, 2> kLogMarks[] = {
    {"\ntraining text:   ", "\nvalidation text: "},
    {"\ndocuments: ", "\ntext_bytes: "},
    {"\nmodel    ", " parameters: "},
    {"\nsweep of ", "; its results go to "},
    {"\n---\n", "\npaid_seconds: "},
    {"\n---\n", "\ntraining_seconds: "}};

bool is_open_as(int descriptor, const std::string& path) {
  struct stat open{}, named{};
  return fstat(descriptor, &open) == 0 && S_ISREG(open.st_mode) &&
         stat(path.c_str(), &named) == 0 && open.st_dev == named.st_dev &&
         open.st_ino == named.st_ino;
}

}  // namespace

bool holds_results(const std::string& folder) {
  const auto has = [&](const char* name) { return path_exists(join_path(folder, name)); };
  return RunFiles{folder}.holds_run() || (has("sweep.json") && has("results.tsv")) ||
         has("sagemaker.json") || (has("config.json") && has("model.safetensors"));
}

bool is_report(const std::string& path) {
  return extension_of(path).starts_with(".htm") &&
         first_bytes(path, 256).find(R"(content="stoker report")") != std::string::npos;
}

bool is_own_log(const std::string& path) {
  if (is_open_as(STDOUT_FILENO, path) || is_open_as(STDERR_FILENO, path)) return true;
  const std::string extension = extension_of(path);
  // A manual or a program may quote a log.
  if (is_text_extension(extension) && extension != ".txt" && extension != ".log") return false;
  const std::string start = '\n' + first_bytes(path, 4096);
  for (size_t at = 0; at != std::string::npos; at = start.find('\n', at + 1)) {
    const std::string_view rest = std::string_view(start).substr(at);
    for (const auto& [first, second] : kLogMarks) {
      // Comparing one letter first keeps this quick in a folder of a million files.
      if (start[at + 1] != first[1] || !rest.starts_with(first)) continue;
      if (rest.find(second) != std::string_view::npos) return true;
    }
  }
  return false;
}

}  // namespace stoker
