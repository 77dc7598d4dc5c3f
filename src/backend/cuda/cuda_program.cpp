#include "backend/cuda/cuda_program.h"

#include <nvtx3/nvToolsExt.h>

#include "backend/cuda/stream_timer.h"
#include "compile/cost.h"
#include "core/error.h"

namespace stoker::cuda {
namespace {

using kernels::check;

class CudaProgram final : public Program {
 public:
  CudaProgram(const Graph& graph, Bindings bindings, const Launchers& launchers)
      : nodes_(graph.nodes),
        generated_(stock_kernels({&graph}, launchers)),
        bindings_(std::move(bindings)),
        with_(launchers) {
    for (const auto& [name, code] : generated_) {
      kernels_.push_back(code.source.empty() ? nullptr : &with_.shelf[code]);
    }
  }

  void run() override {
    if (replay_) {
      check(cudaGraphLaunch(replay_.get(), with_.stream), "launching a CUDA graph");
      return;
    }
    run_nodes(0, nodes_.size());
    record();
  }

  Bindings& bindings() override { return bindings_; }

  void run_nodes(size_t first, size_t end) override {
    for (size_t node = first; node < end; ++node) launch_node(node);
    with_.matmul.save_choices();
  }

  std::vector<NodeTime> run_timed() override {
    StreamTimer timer(with_.stream);
    for (size_t node = 0; node < nodes_.size(); ++node) {
      nvtxRangePushA(generated_[node].name.c_str());
      launch_node(node);
      nvtxRangePop();
      timer.lap();
    }
    return timer.finish();
  }

 private:
  void record() {
    check(cudaStreamBeginCapture(with_.stream, cudaStreamCaptureModeThreadLocal),
          "recording a CUDA graph");
    cudaGraph_t graph = nullptr;
    try {
      for (size_t node = 0; node < nodes_.size(); ++node) launch_node(node);
    } catch (...) {
      cudaStreamEndCapture(with_.stream, &graph);
      throw;
    }
    check(cudaStreamEndCapture(with_.stream, &graph), "recording a CUDA graph");
    const std::shared_ptr<CUgraph_st> recorded(graph, cudaGraphDestroy);
    cudaGraphExec_t replay = nullptr;
    check(cudaGraphInstantiate(&replay, graph), "preparing a CUDA graph");
    replay_.reset(replay, cudaGraphExecDestroy);
  }

  void launch_node(size_t node) {
    const LaunchContext context{bindings_,    bindings_.workspace(node), with_.stream,
                                with_.cublas, &generated_[node].code,    kernels_[node]};
    try {
      std::visit([&](const auto& op) { launch_op(op, context); }, nodes_[node].op);
    } catch (const RunError& error) {
      fail_run("{}: {}", generated_[node].name, error.what());
    }
  }

  template <typename Other>
  void launch_op(const Other& op, const LaunchContext& context) {
    launch(op, context);
  }

  void launch_op(const op::Matmul& op, const LaunchContext& context) {
    with_.matmul.launch(op, context);
  }
  void launch_op(const op::Attention& op, const LaunchContext& context) {
    with_.target.launch(op, context);
  }
  void launch_op(const op::AttentionBackward& op, const LaunchContext& context) {
    with_.target.launch(op, context);
  }

  std::vector<Node> nodes_;
  std::vector<KernelShelf::Wanted> generated_;
  std::vector<const kernels::LoadedKernel*> kernels_;
  Bindings bindings_;
  Launchers with_;
  std::shared_ptr<CUgraphExec_st> replay_;
};

}  // namespace

std::vector<KernelShelf::Wanted> stock_kernels(const std::vector<const Graph*>& graphs,
                                               const Launchers& launchers) {
  std::vector<KernelShelf::Wanted> all;
  for (const Graph* graph : graphs) {
    for (const Node& node : graph->nodes) {
      all.push_back({describe(node), launchers.target.generate(node.op).value_or(codegen::Code{})});
    }
  }
  launchers.shelf.stock(all);
  return all;
}

std::unique_ptr<Program> make_program(const Graph& graph, const Bindings& bindings,
                                      const Launchers& launchers) {
  return std::make_unique<CudaProgram>(graph, bindings, launchers);
}

}  // namespace stoker::cuda
