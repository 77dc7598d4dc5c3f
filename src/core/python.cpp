#include "core/python.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace stoker {
namespace {

constexpr size_t kPipeBytes = 1 << 16;

constexpr const char* kHowToInstall =
    "run `pip install '.[all]'` in stoker's source folder, or set STOKER_PYTHON to an interpreter "
    "that has the package";

// Unlike `python -m stoker`, this imports nothing from the working folder, finds the package of
// the checkout or wheel that holds the binary, and explains a missing package.
constexpr const char* kBootstrap = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
import os
advice = sys.argv.pop(1)
os.environ["STOKER_BINARY"] = binary = sys.argv.pop(1)
above = os.path.dirname(os.path.dirname(binary))
for folder in os.path.join(above, "python"), os.path.dirname(above):
    if os.path.isfile(os.path.join(folder, "stoker", "__main__.py")):
        sys.path.insert(0, folder)
try:
    if sys.version_info < (3, 11):
        raise ImportError
    from stoker.__main__ import main
except ImportError:
    print("error: this needs Python 3.11 or later with the stoker package, and %s is not that; %s"
          % (sys.executable, advice), file=sys.stderr)
    sys.exit(2)
sys.exit(main())
)";

PythonSetup setup_from_environment() {
  const char* chosen = std::getenv("STOKER_PYTHON");
  char path[PATH_MAX];
  return {chosen != nullptr && *chosen != '\0' ? chosen : "python3",
          realpath("/proc/self/exe", path) != nullptr ? path : ""};
}

// The command line of the package's `stoker ARGUMENTS...`. It points into `arguments`.
std::vector<char*> command_line(const std::vector<std::string>& arguments) {
  std::vector<char*> words;
  const auto add = [&](const char* word) { words.push_back(const_cast<char*>(word)); };
  for (const char* word : {python_setup().interpreter.c_str(), "-c", kBootstrap, kHowToInstall,
                           python_setup().binary.c_str()}) {
    add(word);
  }
  for (const std::string& word : arguments) add(word.c_str());
  add(nullptr);
  return words;
}

[[noreturn]] void fail_to_start(const std::string& purpose, int error) {
  fail_input("{} needs Python, and {} did not start ({}); install Python, then {}", purpose,
             python_setup().interpreter, std::strerror(error), kHowToInstall);
}

int wait_for(pid_t process) {
  int status = 0;
  while (waitpid(process, &status, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

PythonSetup& python_setup() {
  static PythonSetup setup = setup_from_environment();
  return setup;
}

void hand_over_to_python(const std::vector<std::string>& arguments) {
  const std::string purpose = fmt::format("`stoker {}`", arguments.front());
  const std::vector<char*> argv = command_line(arguments);
  execvp(argv[0], argv.data());
  fail_to_start(purpose, errno);
}

PythonHelper::PythonHelper(const std::vector<std::string>& task, std::string purpose, Feed feed,
                           Asks asks)
    : purpose_(std::move(purpose)),
      buffer_(kPipeBytes, '\0'),
      feed_(std::move(feed)),
      asks_(asks == Asks::yes) {
  std::vector<std::string> arguments = {"helper"};
  arguments.insert(arguments.end(), task.begin(), task.end());
  const std::vector<char*> argv = command_line(arguments);

  // Unlike a pipe, a socket can be written to without the risk of SIGPIPE.
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) {
    fail_run("{}: {}", purpose_, std::strerror(errno));
  }
  input_ = Descriptor(sockets[0]);
  const Descriptor reading_end(sockets[1]);
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail_run("{}: {}", purpose_, std::strerror(errno));
  output_ = Descriptor(ends[0]);
  const Descriptor writing_end(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (feed_ || asks_) posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  const int error = posix_spawnp(&process_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail_to_start(purpose_, error);
}

PythonHelper::~PythonHelper() {
  if (process_ == 0) return;
  kill(process_, SIGKILL);
  wait_for(process_);
}

void PythonHelper::feed_until_it_prints() {
  while (input_.number() >= 0) {
    if (unsent_.empty() && feed_) unsent_ = feed_();
    if (unsent_.empty()) break;
    pollfd ends[] = {{output_.number(), POLLIN}, {input_.number(), POLLOUT}};
    if (poll(ends, 2, -1) > 0 && ends[0].revents != 0) return;
    const ssize_t sent =
        send(input_.number(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0) unsent_.remove_prefix(sent);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) {
      if (errno == EPIPE || errno == ECONNRESET) break;  // the task has failed, and will say why
      fail_run("{}: {}", purpose_, std::strerror(errno));
    }
  }
  if (!asks_) input_ = Descriptor();
}

std::string_view PythonHelper::read() {
  feed_until_it_prints();
  ssize_t size = 0;
  do {
    size = ::read(output_.number(), buffer_.data(), buffer_.size());
  } while (size < 0 && errno == EINTR);
  if (size < 0) fail_run("{}: {}", purpose_, std::strerror(errno));
  return {buffer_.data(), static_cast<size_t>(size)};
}

// A failing task prints a zero byte and then its message.
std::string_view PythonHelper::next_block() {
  if (process_ == 0) return {};
  std::string_view block = read();
  const size_t zero = block.find('\0');
  if (zero == std::string_view::npos && !block.empty()) return block;
  std::string message(block.substr(zero + 1));
  while (!(block = read()).empty()) message += block;
  finish(message);
  return {};
}

void PythonHelper::finish(const std::string& message) {
  const int status = wait_for(std::exchange(process_, 0));
  if (status == 0 && message.empty()) return;
  const std::string text =
      message.empty() ? fmt::format("{} failed: Python ended with status {}", purpose_, status)
                      : message;
  if (status == 2) throw InputError(text);
  throw RunError(text);
}

std::string PythonHelper::ask(std::string question) {
  unsent_ = question.append("\n");
  std::string answer;
  while (!answer.ends_with('\n')) {
    const std::string_view block = next_block();
    if (block.empty()) fail_run("{}: Python ended without an answer", purpose_);
    answer += block;
  }
  return answer;
}

std::vector<std::string> PythonHelper::lines() {
  std::string text;
  for (auto block = next_block(); !block.empty(); block = next_block()) text += block;
  std::vector<std::string> lines;
  for (size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string::npos;
       start = end + 1) {
    lines.push_back(text.substr(start, end - start));
  }
  return lines;
}

}  // namespace stoker
