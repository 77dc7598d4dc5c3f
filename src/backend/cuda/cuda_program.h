#pragma once

#include "backend/cuda/cuda_target.h"
#include "backend/cuda/matmul.h"

namespace stoker::cuda {

// What a program launches with. The device owns it all.
struct Launchers {
  const CudaTarget& target;
  MatmulLauncher& matmul;
  kernels::Cublas& cublas;
  KernelShelf& shelf;
  const cudaStream_t& stream;
};

// Generates and compiles the graphs' kernels. Gives each node's code in order, which may be empty.
std::vector<KernelShelf::Wanted> stock_kernels(const std::vector<const Graph*>& graphs,
                                               const Launchers& launchers);

// The first run launches op by op, which loads code and times matmuls. Later runs replay a CUDA
// graph of the same launches.
std::unique_ptr<Program> make_program(const Graph& graph, const Bindings& bindings,
                                      const Launchers& launchers);

}  // namespace stoker::cuda
