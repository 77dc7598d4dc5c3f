#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

// Work that needs Python's libraries is done by the Python package, in a process of its own.
namespace stoker {

// The package is looked for near `binary` first, and then wherever the interpreter looks.
struct PythonSetup {
  std::string interpreter;  // $STOKER_PYTHON, or else python3
  std::string binary;       // this program
};

// A program that embeds the engine may change it before any other call.
PythonSetup& python_setup();

// Replaces this process with the package's `stoker ARGUMENTS...`. Without the interpreter or the
// package, says how to install them (status 2).
[[noreturn]] void hand_over_to_python(const std::vector<std::string>& arguments);

// One task of python/stoker/helper.py, and what it prints. Destruction ends it.
class PythonHelper {
 public:
  // Gives the task's standard input a block at a time, and then an empty one.
  using Feed = std::function<std::string_view()>;

  // Whether ask() gives it instead.
  enum class Asks : uint8_t { no, yes };

  // `purpose` is the subject of error messages, such as "reading a.parquet".
  PythonHelper(const std::vector<std::string>& task, std::string purpose, Feed feed = {},
               Asks asks = Asks::no);
  PythonHelper(const PythonHelper&) = delete;
  PythonHelper& operator=(const PythonHelper&) = delete;
  ~PythonHelper();

  // Empty only once the task has succeeded; a failed one throws its own message.
  std::string_view next_block();

  std::vector<std::string> lines();

  // For a task that answers each line of its input with a line.
  std::string ask(std::string question);

 private:
  void feed_until_it_prints();
  std::string_view read();
  void finish(const std::string& message);

  std::string purpose_;
  std::string buffer_;
  Feed feed_;
  bool asks_;
  std::string_view unsent_;
  Descriptor input_;
  Descriptor output_;
  pid_t process_ = 0;
};

}  // namespace stoker
