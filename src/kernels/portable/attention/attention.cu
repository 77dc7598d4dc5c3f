#include "kernels/portable/attention/forward.cuh"
#include "kernels/portable/attention/key_gradients.cuh"
#include "kernels/portable/attention/query_gradients.cuh"

namespace stoker::kernels {
namespace portable {
namespace {

template <typename Visit>
void with_head_size(const AttentionShape& shape, const Visit& visit) {
  if (const char* reason = kPortableNeeds.unsupported(shape)) check(cudaErrorNotSupported, reason);
  if (shape.head_size == 32) visit.template operator()<32>();
  if (shape.head_size == 64) visit.template operator()<64>();
  if (shape.head_size == 80) visit.template operator()<80>();
  if (shape.head_size == 96) visit.template operator()<96>();
  if (shape.head_size == 128) visit.template operator()<128>();
  if (shape.head_size == 256) visit.template operator()<256>();
}

void forward(const AttentionForward& f, cudaStream_t stream) {
  with_head_size(f.shape, [&]<int kSize>() { launch_forward<ForwardConfig<kSize>>(f, stream); });
}

void backward(const AttentionBackward& b, cudaStream_t stream) {
  with_head_size(b.forward.shape, [&]<int kSize>() {
    launch_pass(statistics_kernel<kSize>, b, stream);
    if (b.deterministic) {
      launch_key_gradients<KeyConfig<kSize>>(b, stream);
      launch_query_gradients<QueryConfig<kSize>>(b, stream);
      return;
    }
    const Workspace workspace(b.forward.shape, b.workspace);
    check(cudaMemsetAsync(workspace.d_q_sums, 0, workspace.sum_bytes(kSize), stream),
          "clearing attention's query gradients");
    launch_key_gradients<KeyConfig<kSize>>(b, stream);
    launch_pass(round_d_q_kernel<kSize>, b, stream);
  });
}

}  // namespace
}  // namespace portable

const AttentionKernel& portable_attention() {
  static const AttentionKernel kernel = {kPortableNeeds, portable::forward, portable::backward};
  return kernel;
}

}  // namespace stoker::kernels
