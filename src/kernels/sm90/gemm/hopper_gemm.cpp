#include "core/error.h"
#include "kernels/sm90/gemm/launching.h"

namespace stoker::kernels {
namespace sm90 {
namespace {

TensorMap box_map(const Tensor& matrix) {
  const int bytes = static_cast<int>(size_of(matrix.dtype));
  return make_tensor_map(matrix.data, bytes,
                         {{matrix.cols, 1, kBoxColumns}, {matrix.rows, matrix.pitch(), kBoxRows}},
                         kBoxColumns * bytes);
}

// Each pair of columns gets the same number of clusters, and the rest would idle.
bool should_keep_b(int64_t tiles_across, int k_stages) {
  constexpr int kMostIdleClusters = 2;
  return k_stages + kFewestStagesOfA <= 2 * kStages && tiles_across % kClusterBlocks == 0 &&
         cluster_count() % (tiles_across / kClusterBlocks) <= kMostIdleClusters;
}

}  // namespace
}  // namespace sm90

void hopper_gemm(const Gemm& gemm, const Epilogue& epilogue, cudaStream_t stream) {
  using namespace sm90;
  const auto [m, n, k] = shape_of(gemm);
  const DType type = gemm.a.dtype;
  const int64_t product_columns = epilogue.second_b ? 2 * n : n;

  GemmArguments args{};
  args.k_stages = static_cast<int>(ceil_div(k * size_of(type), kRowBytes));
  const bool keeps_b = may_keep_b(type, epilogue.exchanged_sums) &&
                       should_keep_b(ceil_div(product_columns, kTileColumns), args.k_stages);
  args.order = keeps_b ? TileOrder::side_by_side(m, product_columns, kTileRows, kTileColumns)
                       : TileOrder(m, product_columns, k * size_of(type), kTileRows, kTileColumns);
  args.ring_stages = Divisor(keeps_b ? 2 * kStages - args.k_stages : kStages);
  args.a = operand_map(gemm.a, keeps_b ? kPanelRows : kTileRows);
  args.b[0] = operand_map(gemm.b, kPanelRows);
  if (epilogue.second_b) args.b[1] = operand_map(epilogue.second_b, kPanelRows);
  TensorMap* map = args.maps;
  for (const auto& [tensor, is_transposed] : epilogue.matrices) {
    *map++ = is_transposed ? operand_map(tensor, kTileColumns) : box_map(tensor);
  }
  args.a_scale = gemm.a_scale;
  args.b_scale = gemm.b_scale;
  args.exchange = gemm.workspace.as<uint32_t>();
  args.body = epilogue.body;

  int clusters = static_cast<int>(std::min<int64_t>(args.order.pairs(), cluster_count()));
  const int across = static_cast<int>(args.order.across());
  if (epilogue.exchanged_sums > 0) {
    const int64_t bytes = exchange_bytes(m, n, epilogue.exchanged_sums);
    // A row's tiles wait for each other, so they must all run at once.
    if (gemm.workspace.bytes() < bytes || clusters < across) {
      fail_run("a matmul with sums over its rows needs {} SMs and {} bytes of workspace",
               kClusterBlocks * across, bytes);
    }
    check(cudaMemsetAsync(gemm.workspace.data, 0xFF, bytes, stream),
          "clearing a matmul's row sums");
  }
  if (keeps_b || epilogue.exchanged_sums > 0) clusters = clusters / across * across;
  epilogue.kernel->launch(clusters * kClusterBlocks, kBlockThreads, &args, stream);
}

}  // namespace stoker::kernels
