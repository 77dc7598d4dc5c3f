#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/engine.h"

namespace stoker {

struct KernelVerdict {
  std::optional<Node> node;
  std::string kernel;  // such as "hopper"
  std::string fault;   // empty if it is right
  double share = 0;    // its worst error, as a share of what is allowed
};

// Runs a schedule on the engine's device, a kernel at a time. Each distinct kernel also runs on the
// CPU from the same bits, and gets a verdict. Of a large result, only the first rows are compared.
// It stops after the first fault, and gives whether there was none.
bool run_in_lockstep(Engine& engine, const Schedule& schedule, const Target& target,
                     std::vector<KernelVerdict>& verdicts);

// Equal for two nodes that launch the same code on operands of the same shapes.
std::string signature_of(const Node& node, const Target& target);

}  // namespace stoker
