#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "codegen/nvrtc/compiler.h"

namespace stoker::codegen {

// The options of every kernel, less its target.
std::vector<std::string> common_options();

// The loaded library. Its functions are declared here, so that the build needs no toolkit.
class Nvrtc {
 public:
  explicit Nvrtc(const std::string& path);

  std::string version() const;
  bool knows(int32_t architecture) const;

  // Several threads may call this at once. They take turns in NVRTC's C++ front end, which is
  // about an eighth of a Hopper matmul's time and grows with each header that a source includes.
  KernelBinary compile(const KernelSource& source) const;

 private:
  struct Program;
  using Status = int;  // 0 is success

  // A text or a binary that NVRTC hands over in two calls.
  struct Output {
    Status (*size)(Program*, size_t*);
    Status (*copy)(Program*, char*);
  };

  std::vector<std::string> options_for(int32_t architecture) const;
  std::string read(const Output& output, Program* program) const;
  void check(Status status) const;

  int major_ = 0;
  int minor_ = 0;
  std::vector<int> architectures_;

  const char* (*describe_)(Status);
  Status (*create_)(Program**, const char* text, const char* name, int header_count,
                    const char* const* header_texts, const char* const* header_names);
  Status (*compile_)(Program*, int option_count, const char* const* options);
  Status (*destroy_)(Program**);
  Output log_, cubin_, ptx_;
};

}  // namespace stoker::codegen
