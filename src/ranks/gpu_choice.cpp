#include "ranks/gpu_choice.h"

#include "core/error.h"

namespace stoker {

GpuChoice choose_gpu(const Placement& place, int64_t visible) {
  constexpr const char* kShowAll =
      "let every rank see all of the host's GPUs. With Slurm, use --gpus-per-node in place of "
      "--gpus-per-task, or add --gpu-bind=none";
  // A scheduler may show each rank only the one GPU that is its own.
  if (visible == 1 && place.copies == 1) {
    if (place.local_count == 1 || place.local_rank != 0) return {};
    return {
        .warning = fmt::format(
            "this host has {} ranks, and each sees only one GPU. If it is the same one, start "
            "fewer ranks. If each is confined to its own, NCCL cannot use NVLink between them, and "
            "is slower or fails: {}",
            place.local_count, kShowAll)};
  }
  if (place.local_rank >= visible || place.copies > visible) {
    fail_input(
        "this host has {} ranks but {} GPUs that they can see; start one rank for each GPU, or "
        "check CUDA_VISIBLE_DEVICES and {}",
        place.local_count, visible, kShowAll);
  }
  return {.index = place.local_rank};
}

}  // namespace stoker
