#include "report/metrics_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace stoker {
namespace {

constexpr size_t kLongestLine = 64 * 1024;

bool stays_true(std::string_view line, int64_t steps_done) {
  if (line.size() > kLongestLine) return false;
  try {
    const JsonView json = JsonView::parse(line, "metrics");
    const std::optional<int64_t> step = json["step"].integer();
    return step && (json["loss"] ? *step <= steps_done : *step < steps_done);
  } catch (const InputError&) {
    return false;  // torn by a crash
  }
}

[[noreturn]] void fail_appending(const std::string& path) {
  fail_run("cannot write {}: {}; put that right and run the same command to resume", path,
           std::strerror(errno));
}

}  // namespace

std::string metrics_up_to(std::string_view text, int64_t steps_done) {
  std::string kept;
  for (size_t end; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1)) {
    if (stays_true(text.substr(0, end), steps_done)) kept += text.substr(0, end + 1);
  }
  return kept;
}

bool is_metrics_file(std::string_view text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  const auto holds = [&](const char* key) { return line.find(key) != std::string_view::npos; };
  const bool torn = line.size() == text.size() && line.starts_with('{') && !line.ends_with('}');
  return torn || holds(R"("step_ms")") || holds(R"("val_loss")");
}

MetricsFile::MetricsFile(std::string path, int64_t steps_done) : path_(std::move(path)) {
  if (path_exists(path_)) write_file(path_, metrics_up_to(MappedFile(path_).bytes(), steps_done));
  file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file_.number() < 0) fail_appending(path_);
}

void MetricsFile::append(const Figures& figures) {
  const std::string line = figures.json().line() + "\n";
  for (size_t done = 0; done < line.size();) {
    const ssize_t put = write(file_.number(), line.data() + done, line.size() - done);
    if (put > 0) done += put;
    if (put < 0 && errno != EINTR) fail_appending(path_);
  }
}

void MetricsFile::sync() const {
  if (fdatasync(file_.number()) != 0 && errno != EINVAL) fail_appending(path_);
}

}  // namespace stoker
