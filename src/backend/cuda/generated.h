#pragma once

#include <map>
#include <span>

#include "codegen/code.h"
#include "codegen/nvrtc/compiler.h"
#include "compile/memory_plan.h"
#include "kernels/generated/arguments.h"
#include "kernels/module.h"

namespace stoker::cuda {

// The generated kernels that a device has loaded. Layers that are alike have one source.
class KernelShelf {
 public:
  struct Wanted {
    std::string name;  // for messages
    codegen::Code code;
  };

  explicit KernelShelf(int32_t architecture) : architecture_(architecture) {}

  // Compiles what it lacks, in parallel. It passes over empty sources.
  void stock(std::span<const Wanted> wanted);

  // It must have been stocked.
  const kernels::LoadedKernel& operator[](const codegen::Code& code);

 private:
  int32_t architecture_;
  std::map<std::string, std::string> binaries_;  // by source
  std::map<std::string, kernels::LoadedKernel> loaded_;
};

kernels::BodyArguments bind(const codegen::Binding& binding, const Body& body, const Bindings& at,
                            Tensor workspace);

}  // namespace stoker::cuda
