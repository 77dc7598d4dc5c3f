#include "cli/python_handover.h"

namespace stoker::cli {
namespace {

struct PythonCommand {
  const char* name;
  const char* description;
};

constexpr PythonCommand kPythonCommands[] = {
    {"run", "Run a PyTorch script with our compiler behind its torch.compile"},
    {"sweep", "Try many configs on one budget, and keep the gains that a repeat confirms"},
    {"report", "Draw runs and sweeps as one HTML page"},
    {"sagemaker", "Submit a run or a sweep to SageMaker as Spot jobs"},
};

}  // namespace

void add_python_commands(Command root) {
  for (const PythonCommand& command : kPythonCommands) {
    root.subcommand(command.name, command.description);
  }
}

bool is_python_command(std::string_view name) {
  for (const PythonCommand& command : kPythonCommands) {
    if (name == command.name) return true;
  }
  return false;
}

}  // namespace stoker::cli
