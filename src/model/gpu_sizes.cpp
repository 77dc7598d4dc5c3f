#include "model/gpu_sizes.h"

#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"

namespace stoker {

// The GPU's kernels move 16 bytes at a time.
void validate_for_gpu(const ModelConfig& model) {
  const bool gate_may_be_matmul = model.value_embeddings && model.gate_channels > 16;
  for (const auto& [key, size] :
       {std::pair{"width", model.width},
        {"hidden", model.hidden},
        {"gate_channels", gate_may_be_matmul ? model.gate_channels : 0}}) {
    if (size % 8 == 0) continue;
    fail_input("model.{} is {}, but a GPU needs a multiple of 8; try {}, or train.device=cpu", key,
               size, round_up(size, 8));
  }
}

}  // namespace stoker
