#pragma once

#include <span>

#include "core/tensor.h"
#include "kernels/launch.h"
#include "kernels/needs/workspaces.h"

// Sums over a whole tensor. Blocks write partial sums and a second kernel adds those in a fixed
// order, so that the result has the same bits on every run.
namespace stoker::kernels {

struct Partials {
  const float* parts;  // (count, total.size())
  int count;
  Tensor total;  // f32, added to
};

// The second kernel.
inline constexpr int kMostTotals = 8;
void add_partials(std::span<const Partials> all, cudaStream_t stream);

// total += the sum of f32 x, or of its squares
void sum(Tensor x, bool squares, Tensor total, Tensor workspace, cudaStream_t stream);

// Finishes a generated kernel's scatter. Each chunk of its sorted rows has set aside, in a row of
// `carried`, its part of a run that began in an earlier chunk, and in `keys` that run's index or
// -1.
void add_carried(const float* carried, const int32_t* keys, int chunks, Tensor table,
                 cudaStream_t stream);

// op::Scan defines it. x and out are each f32 or bf16.
void scan(Tensor x, Tensor out, int64_t length, bool takes_max, bool backwards,
          cudaStream_t stream);

}  // namespace stoker::kernels
