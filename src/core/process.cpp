#include "core/process.h"

#include <fcntl.h>
#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "core/error.h"

namespace stoker {

void fill_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);  // takes the lowest free number
  }
}

void require_output_written() {
  std::fflush(stdout);
  // A pipe or a terminal cannot seek, and its reader may leave when it has seen enough.
  if (std::ferror(stdout) == 0 || lseek(STDOUT_FILENO, 0, SEEK_CUR) < 0) return;
  fail_run("cannot write standard output; its disk is full, or it is over the limit on file size");
}

std::string expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string owner = path.substr(0, end);
  glob_t found{};
  glob(owner.c_str(), GLOB_TILDE_CHECK | GLOB_NOCHECK, nullptr, &found);
  const bool known = found.gl_pathc == 1 && found.gl_pathv[0][0] == '/';
  const std::string home = known ? found.gl_pathv[0] : owner;
  globfree(&found);
  return home + path.substr(end);
}

}  // namespace stoker
