#pragma once

#include <map>
#include <optional>

#include "compile/graph.h"
#include "compile/target.h"
#include "ir/expr.h"

// The steps from a model's forward graph to a schedule, in the order that they run. Each matches
// structure and never a name, so a model that misses one is slower and still right.
namespace stoker {

// A matmul with few outputs, such as a gate, is a few row sums.
ir::Graph sum_narrow_matmuls(const ir::Graph& graph);

// Gives q and k the head size of v, with zeros, where the target's attention needs that.
ir::Graph pad_narrow_keys(const ir::Graph& graph, int64_t length, const Target& target);

// Marks the matmuls that gain from FP8, in a pass of that many tokens.
ir::Graph choose_fp8(const ir::Graph& graph, int64_t tokens, bool include_head);

// What a head's gradients are made of. The logits' gradient is `gradient` times `row_scales`.
struct HeadParts {
  ir::Id logits, gradient;
  std::optional<ir::Id> row_scales;
};

struct ExpandedLosses {
  ir::Graph graph;
  std::map<ir::Id, HeadParts> heads;  // by the node of each token's loss
};

// Turns each head_loss into a matmul and a loss kernel. With `through_odds`, a head that is not in
// FP8 does most of the softmax in the matmul's body, which works only for training.
ExpandedLosses expand_losses(const ir::Graph& graph, bool through_odds);

// The gradients that enter and leave a graph which is part of a larger model. Numbers are of inputs
// and outputs.
struct GradientEnds {
  std::map<size_t, int64_t> of_roots;    // the input that holds each one's gradient
  std::map<int64_t, int64_t> of_inputs;  // the output that takes each one's gradient
};

// Appends the backward pass of `scale` times the sum of the first root, unless `ends` gives the
// roots' gradients. It ends in accumulate and output nodes, which become roots.
ir::Graph differentiate(ExpandedLosses forward, double scale, bool gives_out_dots,
                        const GradientEnds& ends = {});

enum class Recompute : uint8_t {
  none,
  activations,  // norms and activation functions run again in the backward pass
  layers,       // each layer runs again, so only its input is kept
};

ir::Graph recompute(const ir::Graph& graph, Recompute level);

// A tensor that exists in FP8.
struct Fp8Site {
  std::string name;  // does not depend on the micro-batch
  DType dtype;
};

// Region::fp8_scales has a row for each site, which starts with its Fp8Scale. The padding gives
// each the 16-byte alignment that cuBLASLt may ask for.
inline constexpr int64_t kFp8ScaleStride = 4;

inline Value fp8_scale_of(int64_t site) {
  return in_region(Region::fp8_scales, DType::f32, site * kFp8ScaleStride, 1, 2);
}

// Casts the operands of the marked matmuls. With `saves_slopes`, an activation's derivative that
// only feeds such an operand is saved in FP8 too.
ir::Graph cast_to_fp8(const ir::Graph& graph, bool saves_slopes, std::vector<Fp8Site>& sites);

// A value that is used only in slices is computed slice by slice, down to the matmul that makes it.
ir::Graph push_slices(const ir::Graph& graph);

// Copies each slice that a matmul or attention could not read in place.
ir::Graph align_operands(const ir::Graph& graph);

// Copies each part of a concat that cannot simply be computed in its place there.
ir::Graph own_concat_parts(const ir::Graph& graph);

// What a graph leaves open.
struct Frame {
  int64_t tokens = 0;
  int64_t length = 1;
  std::vector<Value> bound;  // by the number of an input or an output
  std::vector<Fp8Site> fp8_sites;
  float loss_scale = 0;  // of the loss kernels' gradients
  bool fuse = true;      // whether heavy ops get bodies
};

// Appends kernels that compute the roots. It gives each heavy op as much of the work around it as
// the target takes, and stores whichever values cost the fewest bytes.
void partition(const ir::Graph& graph, const Frame& frame, const Target& target, Graph& schedule);

// Runs the kernels that touch a head's logits on a few rows at a time, so that all the logits never
// exist.
void chunk_losses(Graph& schedule, const Target& target);

}  // namespace stoker
