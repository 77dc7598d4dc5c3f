#include "core/log.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "core/printable.h"

namespace stoker {
namespace {

std::atomic<int> quiet_logs{0};

}  // namespace

QuietLog::QuietLog() { ++quiet_logs; }
QuietLog::~QuietLog() { --quiet_logs; }
bool QuietLog::is_on() { return quiet_logs > 0; }

void log_line(std::string_view line) {
  if (QuietLog::is_on()) return;
  // On a terminal, first wipe whatever progress line is showing.
  const char* wipe = isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "";
  std::fprintf(stderr, "%s%s\n", wipe, printable(line).c_str());
}

}  // namespace stoker
