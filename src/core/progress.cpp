#include "core/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "core/log.h"
#include "core/printable.h"
#include "core/text.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;

constexpr size_t kBarWidth = 20;

thread_local std::function<void()> hook;

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string label)
    : label_(std::move(label)), on_terminal_(!QuietLog::is_on() && isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (drawn_) std::fputs("\r\033[K", stderr);
}

void Progress::update(double share, std::string_view detail) {
  if (hook) hook();
  const auto now = Clock::now();
  if (now - shown_at_ < (on_terminal_ ? 100ms : 5000ms)) return;
  shown_at_ = now;

  std::string line = label_;
  if (share >= 0) {
    share = std::min(share, 1.0);
    const std::string filled(static_cast<size_t>(share * kBarWidth), '=');
    if (on_terminal_) line += fmt::format(" [{:<{}}]", filled, kBarWidth);
    line += fmt::format(" {:3.0f}%", 100 * share);
  }
  if (!detail.empty()) line += fmt::format("  {}", detail);
  if (!on_terminal_) return log_line(line);

  line = printable(line);
  // A line that wrapped could not be drawn over.
  line.resize(complete_utf8_prefix(std::string_view(line).substr(0, terminal_width() - 1)));
  std::fprintf(stderr, "\r%s\033[K", line.c_str());
  drawn_ = true;
}

ProgressHook::ProgressHook(std::function<void()> poll)
    : outer_(std::exchange(hook, std::move(poll))) {}

ProgressHook::~ProgressHook() { hook = std::move(outer_); }

}  // namespace stoker
