// A warp takes a token, and goes back through its sequence 32 places at a time. Few hold the same
// id. For each that does, the lanes compare the two runs side by side. Bound by latency.

#include "kernels/portable/ops/lookups.h"
#include "kernels/portable/ops/reduce.cuh"

namespace stoker::kernels {
namespace {

// How many ids, up to `most`, are equal in the runs that end at `here` and `there`.
__device__ int shared_run(const int32_t* here, const int32_t* there, int most) {
  for (int done = 0;; done += kWarp) {
    const int back = done + threadIdx.x % kWarp;
    const unsigned differ = __ballot_sync(kAllLanes, back >= most || here[-back] != there[-back]);
    if (differ != 0) return done + __ffs(differ) - 1;
  }
}

__global__ void match_kernel(const int32_t* __restrict__ all, int64_t* out, int rows, int length,
                             int longest) {
  if (thread_index() / kWarp >= rows) return;
  const int row = thread_index() / kWarp, lane = threadIdx.x % kWarp, here = row % length;
  const int32_t* ids = all + row - here;
  const int id = ids[here];
  int best = 0, next = 0;
  for (int latest = here - 1; latest >= best && best < longest; latest -= kWarp) {
    // Only a run that also agrees one id beyond the best so far can beat it.
    const int own = latest - lane;
    const bool may_win = own >= best && ids[own] == id && ids[own - best] == ids[here - best];
    for (unsigned left = __ballot_sync(kAllLanes, may_win); left != 0; left &= left - 1) {
      const int there = latest - (__ffs(left) - 1);
      const int run = shared_run(ids + here, ids + there, min(longest, there + 1));
      if (run > best) best = run, next = ids[there + 1];
    }
  }
  if (lane == 0) out[row] = int64_t{best} << 32 | next;
}

}  // namespace

void match(Tensor ids, Tensor out, int64_t length, int64_t longest, cudaStream_t stream) {
  match_kernel<<<ceil_div(ids.rows * kWarp, kThreads), kThreads, 0, stream>>>(
      ids.as<int32_t>(), out.as<int64_t>(), ids.rows, length, longest);
  check_launch("match");
}

}  // namespace stoker::kernels
