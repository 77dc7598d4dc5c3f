#pragma once

#include <string_view>

#include "cli/command.h"
#include "core/python.h"

namespace stoker::cli {

// Lists the commands that the Python package implements, so that --help shows them.
void add_python_commands(Command root);

bool is_python_command(std::string_view name);

}  // namespace stoker::cli
