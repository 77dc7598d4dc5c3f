#pragma once

#include <string>

namespace stoker {

// The linker's hash of the program or module that holds the engine, in hex. Any change to the code
// changes it. Empty if the linker wrote none.
std::string build_id();

}  // namespace stoker
