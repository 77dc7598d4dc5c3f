#include "runtime/call.h"

#include <algorithm>

#include "bindings/python/bindings.h"
#include "bindings/python/graph.h"
#include "bindings/python/lent_device.h"
#include "compile/cost.h"
#include "core/error.h"

namespace stoker::python {
namespace {

using Addresses = std::vector<uintptr_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// An outline with its results and sizes, before anything is compiled.
struct Function {
  Outline outline;
  CallRequest request;
  std::string precision;
  bool portable = false;
};

Function function_of(const Draft& draft, const std::vector<DraftExpr>& results,
                     const std::vector<std::string>& dtypes, int64_t tokens, int64_t length,
                     const std::string& precision, const std::string& kernels) {
  if (kernels != "auto" && kernels != "portable")
    fail_input("kernels is '{}'; use auto or portable", kernels);
  const std::array kPrecisions{"auto", "fp32", "bf16", "fp8", "fastest"};
  if (std::ranges::count(kPrecisions, precision) == 0) {
    fail_input("precision is '{}'; use auto, fp32, bf16, fp8 or fastest", precision);
  }
  if (results.empty()) fail_input("a region needs at least one output");
  Function function{
      outline_with(draft, results), {tokens, length}, precision, kernels == "portable"};
  for (size_t root = 0; root < results.size(); ++root) {
    const DType dtype = dtype_named(dtypes.at(root));
    if ((dtype == DType::i64) != draft.outline.graph[results[root].id].is_int) {
      fail_input("output {} cannot be {}: only integers are int64", root, dtypes[root]);
    }
    function.request.output_types.push_back(dtype);
  }
  return function;
}

std::vector<size_t> differentiable_outputs(const Function& function) {
  const std::vector<bool> learns = function.outline.learns();
  std::vector<size_t> outputs;
  for (size_t root = 0; root < function.outline.graph.roots.size(); ++root) {
    if (learns[function.outline.graph.roots[root]]) outputs.push_back(root);
  }
  return outputs;
}

// In a narrower model, FP8's casts cost more than its matmuls save.
bool is_wide(const ir::Graph& graph) {
  constexpr int64_t kNarrowestWinner = 512;
  const std::vector<bool> live = graph.live();
  for (ir::Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (!live[id] || (node.op != ir::Op::matmul && node.op != ir::Op::head_loss)) continue;
    const auto [rows, cols] = graph[node.in[1]].shape;
    if (std::min(rows, cols) >= kNarrowestWinner) return true;
  }
  return false;
}

// Nothing is timed here, so `fastest` takes FP8 only with the Hopper kernels, where it is known to
// win.
bool uses_fp8(const Function& function, const Target& target, const std::optional<GpuCard>& card) {
  const std::string& precision = function.precision;
  if (card && precision == "fp32") {
    fail_input("precision: fp32 is for the CPU; on a GPU use bf16 or fp8");
  }
  if (card && precision == "fp8" && !card->has_fp8()) {
    fail_input("precision: fp8 needs sm_89 or newer, and the {} is sm_{}; use bf16", card->name,
               card->architecture);
  }
  return precision == "fp8" || (precision == "fastest" && target.abilities().hides_epilogues &&
                                is_wide(function.outline.graph));
}

struct KernelFacts {
  bool is_backward = false;
  std::string name, implementation, remark;
  std::vector<std::string> labels;
  double flops = 0, bytes = 0;
};

// A function, compiled for one device and one set of outputs that get cotangents.
class Call {
 public:
  // With a `card`, it is only planned.
  Call(const Function& function, const std::vector<size_t>& seeded, std::string device,
       uintptr_t stream, const std::string& card, bool deterministic)
      : device_(std::move(device)) {
    KernelRequest kernels = kernels_for(function.outline, function.request.length, deterministic);
    kernels.portable = function.portable;
    if (function.portable) kernels.attention = "portable";
    const auto plan_for = [&](const Target& target, const std::optional<GpuCard>& its_card) {
      CallRequest request = function.request;
      request.seeded = seeded;
      request.fp8 = uses_fp8(function, target, its_card);
      plan = plan_call(function.outline, request, target);
      target_ = &target;
    };
    if (!card.empty()) {
      planned_target_ = target_for(card_named(card), kernels);
      plan_for(*planned_target_, card_named(card));
      return;
    }
    LentDevice lent(device_, stream);
    plan_for(lent.select_kernels(kernels), lent->card());
    compiled_ = std::make_unique<CompiledCall>(*lent, plan);
  }

  // Gives the forward pass's FP8 scales, which the backward pass takes.
  std::vector<float> run(const std::vector<Addresses>& owned, uintptr_t scratch, uintptr_t stream,
                         const std::optional<std::vector<float>>& scales) {
    CallMemory memory{.scratch = as_address(scratch)};
    for (size_t kind = 0; kind < kOwnedKinds; ++kind) {
      std::ranges::transform(owned.at(kind), std::back_inserter(memory.owned.at(kind)), as_address);
    }
    const LentDevice lent(device_, stream);
    if (!scales) return compiled().forward(memory);
    compiled().backward(memory, *scales);
    return {};
  }

  std::vector<double> time_last_pass(uintptr_t stream) {
    const LentDevice lent(device_, stream);
    std::vector<double> times;
    for (const NodeTime& time : compiled().time_last_pass()) times.push_back(time.duration_ms);
    return times;
  }

  std::vector<KernelFacts> kernels() const {
    std::vector<KernelFacts> all;
    for (const CallPlan::Pass* pass : {&plan.forward, &plan.backward}) {
      for (Node node : pass->graph.nodes) {
        const Cost cost = cost_of(node.op);
        std::vector<std::string> labels{node.label};
        for (const Body* body : bodies_of(node.op)) {
          labels.insert(labels.end(), body->labels.begin(), body->labels.end());
        }
        all.push_back({pass == &plan.backward, describe(node), target_->kernel_name(node.op),
                       node.remark, labels, cost.flops, cost.bytes});
      }
    }
    return all;
  }

  CallPlan plan;

 private:
  CompiledCall& compiled() {
    if (!compiled_) fail_input("this region was planned for a made-up card, and cannot run");
    return *compiled_;
  }

  std::string device_;
  std::unique_ptr<Target> planned_target_;
  const Target* target_ = nullptr;
  std::unique_ptr<CompiledCall> compiled_;
};

}  // namespace

void add_calls(nb::module_& module) {
  nb::class_<Function>(module, "Function").def("differentiable_outputs", differentiable_outputs);
  module.def("function", function_of);

  nb::class_<KernelFacts>(module, "KernelFacts")
      .def_ro("is_backward", &KernelFacts::is_backward)
      .def_ro("name", &KernelFacts::name)
      .def_ro("implementation", &KernelFacts::implementation)
      .def_ro("remark", &KernelFacts::remark)
      .def_ro("labels", &KernelFacts::labels)
      .def_ro("flops", &KernelFacts::flops)
      .def_ro("bytes", &KernelFacts::bytes);

  nb::class_<Call>(module, "Call")
      .def(nb::init<const Function&, const std::vector<size_t>&, std::string, uintptr_t,
                    const std::string&, bool>(),
           WithoutGil())
      .def("run", &Call::run, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil())
      .def("time_last_pass", &Call::time_last_pass, WithoutGil())
      .def("kernels", &Call::kernels)
      .def("saved_bytes", [](const Call& call) { return call.plan.saved_bytes; })
      .def("scratch_bytes",
           [](const Call& call, bool backward) {
             return scratch_bytes(call.plan, backward ? call.plan.backward : call.plan.forward);
           })
      .def("with_gradients", [](const Call& call) { return call.plan.with_gradients; })
      .def("read_in_backward", [](const Call& call) { return call.plan.read_in_backward; });
}

}  // namespace stoker::python
