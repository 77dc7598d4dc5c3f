#pragma once

#include <span>

#include "core/kinds.h"
#include "core/tensor.h"
#include "kernels/launch.h"
#include "kernels/needs/workspaces.h"

namespace stoker::kernels {

class Cublas;

struct MuonMatrix {
  float* master;
  const float* gradient;
  void* weights;  // bf16, optional
  float* momentum;
  float* variance;
};

struct Muon {
  static constexpr int kMostMatrices = 64;  // their addresses fit in a kernel's arguments
  int64_t rows = 0;
  int64_t cols = 0;
  std::span<const MuonMatrix> matrices;
  const UpdateSettings* settings = nullptr;
  MuonRule rule;
};
void muon(const Muon& op, Cublas& cublas, Tensor workspace, cudaStream_t stream);

}  // namespace stoker::kernels
