#include "graph/passes/merge.h"
#include "graph/passes/passes.h"

namespace stoker {

void fuse(Graph& graph, const Target& target) {
  fuse_loss(graph, target);
  fuse_embedding_norm(graph);
  fuse_matmuls(graph, target);
  fuse_norms(graph, target);
  fuse_biases(graph, target);
  fuse_casts(graph, target);
  fuse_norms_into_matmuls(graph, target);
  fuse_attention(graph, target);
}

}  // namespace stoker
