#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// Compiles CUDA source at run time, with NVRTC. It needs no GPU.
namespace stoker::codegen {

struct KernelSource {
  std::string name;      // for messages
  std::string text;      // C++20; it may include embedded_headers() and nothing else
  int32_t architecture;  // 80, 89, 90, 120...; 90 compiles as sm_90a
};

struct KernelBinary {
  std::string code;    // a cubin, or PTX with its closing NUL
  bool is_ptx;         // NVRTC does not know the architecture, so this is for compute_80
  std::string report;  // warnings and ptxas's account of registers and spills, cached or not
  bool was_cached;
};

// One binary for each source, in order. What kernel_cache_folder() lacks is compiled, on all
// cores. Throws RunError with the name and the log of a source that does not compile, or with how
// to install NVRTC.
std::vector<KernelBinary> compile_kernels(std::span<const KernelSource> sources);

// Changes with NVRTC, its options and the embedded headers. Throws as compile_kernels does.
uint64_t compiler_identity();

std::string kernel_cache_folder();

struct CompilerCheck {
  std::string version;  // such as "13.0"
  std::string path;
  bool knows_architecture;
  bool can_write_cache;
};

// Compiles a small kernel, whatever the cache holds. Throws as compile_kernels does.
CompilerCheck check_compiler(int32_t architecture);

}  // namespace stoker::codegen
