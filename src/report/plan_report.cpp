#include "report/plan_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "compile/cost.h"
#include "core/arithmetic.h"
#include "report/records.h"

namespace stoker {
namespace {

constexpr std::array<const char*, kRegionCount> kRegionNames = {
    "parameters", "bf16_weights", "gradients", "optimizer",
    "fp8_scales", "constants",    "io",        "cache"};

// The nodes that do the same job in each layer, or on each chunk of the loss.
struct ScheduleLine {
  std::string phase, op, kernel, remark;
  int64_t launches = 0;  // in one step
  double bytes = 0;      // that those read and write
};

const char* phase_name(Phase phase) {
  return std::array{"forward", "recompute", "backward", "update"}.at(static_cast<size_t>(phase));
}

std::vector<ScheduleLine> schedule_lines(const RunPlan& plan, const Target& target) {
  std::vector<ScheduleLine> lines;
  for (const Schedule* schedule : {&plan.pass, &plan.measure, &plan.update}) {
    for (const Node& node : schedule->graph.nodes) {
      const ScheduleLine line{phase_name(node.phase), describe(node), target.kernel_name(node.op),
                              node.remark};
      auto found = std::find_if(lines.begin(), lines.end(), [&](const ScheduleLine& other) {
        return other.op == line.op && other.phase == line.phase && other.kernel == line.kernel &&
               other.remark == line.remark;
      });
      if (found == lines.end()) found = lines.insert(found, line);
      const int64_t launches = schedule == &plan.pass ? plan.passes_per_step() : 1;
      found->launches += launches;
      found->bytes += static_cast<double>(launches) * cost_of(node.op).bytes;
    }
  }
  return lines;
}

template <typename OpType>
std::set<std::string> kernels_for(const RunPlan& plan, const Target& target) {
  std::set<std::string> names;
  for (const Node& node : plan.pass.graph.nodes) {
    if (!std::holds_alternative<OpType>(node.op)) continue;
    // "a or b" is a choice that timing makes.
    constexpr std::string_view kOr = " or ";
    const std::string name = target.kernel_name(node.op);
    const size_t split = name.find(kOr);
    names.insert(name.substr(0, split));
    if (split != std::string::npos) names.insert(name.substr(split + kOr.size()));
  }
  return names;
}

std::string joined(const std::set<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : " and ") + name;
  return text;
}

const char* precision_of(const RunPlan& plan, const Target& target) {
  if (plan.request.fp8) return "fp8";
  return target.compute_type() == DType::f32 ? "fp32" : "bf16";
}

std::string memory_line(const RunPlan& plan) {
  const auto bytes = [&](Region region) {
    return plan.region_bytes.at(static_cast<size_t>(region));
  };
  const int64_t weights = bytes(Region::master) + bytes(Region::weights);
  const int64_t named = weights + bytes(Region::gradients) + bytes(Region::optimizer);
  return fmt::format("{}: weights {}, gradients {}, optimizer {}, activations {}",
                     bytes_text(plan.peak_bytes()), bytes_text(weights),
                     bytes_text(bytes(Region::gradients)), bytes_text(bytes(Region::optimizer)),
                     bytes_text(plan.peak_bytes() - named));
}

std::string tables_line(const RunPlan& plan) {
  const std::span<const Parameter> tables = plan.weights.parameters.tables();
  if (tables.empty()) return "";
  int64_t size = 0;
  for (const Parameter& table : tables) size += table.size();
  return fmt::format(
      "tables   {} of those are in {} sparse table{} of up to {} rows: {} of the model's file\n",
      with_prefix(static_cast<double>(size)), tables.size(), tables.size() > 1 ? "s" : "",
      std::ranges::max(tables, {}, &Parameter::rows).rows(),
      bytes_text(size * size_of(DType::f32)));
}

std::string growth_line(const RunPlan& plan) {
  if (plan.earlier.empty()) return "";
  const PlanRequest& first = plan.earlier.front().request;
  const int64_t halvings = first.window_doublings;
  return fmt::format("growth   from {} tokens a step{}, in {} stages\n",
                     first.step_sequences * first.length,
                     halvings > 0 ? fmt::format(" and 1/{} of each window", 1 << halvings) : "",
                     plan.earlier.size() + 1);
}

}  // namespace

const char* name_of(Recompute level) {
  return std::array{"none", "activations", "layers"}.at(static_cast<size_t>(level));
}

std::string plan_overview(const RunPlan& plan, const Target& target, const std::string& device) {
  const PlanRequest& request = plan.request;
  const ModelConfig& model = request.model;
  const std::string shape =
      model.captured
          ? "a PyTorch module"
          : fmt::format("{} layers, width {}, {}/{} heads of {}, MLP {}", model.layers, model.width,
                        model.heads, model.kv_heads, model.head_size, model.hidden);
  return fmt::format(
      "model    {} parameters: {}, vocabulary {}\n{}"
      "step     {} tokens: {} x micro-batch {} x length {}; {} FLOPs a token; recompute {}\n{}"
      "device   {} in {}; attention {}, matmul {}\n"
      "memory   {}",
      with_prefix(static_cast<double>(plan.weights.parameters.count())), shape, model.vocab,
      tables_line(plan), request.step_sequences * request.length, plan.passes_per_step(),
      request.micro_batch, request.length, with_prefix(static_cast<double>(plan.flops.model)),
      name_of(request.recompute.value_or(Recompute::none)), growth_line(plan), device,
      precision_of(plan, target), joined(kernels_for<op::Attention>(plan, target)),
      joined(kernels_for<op::Matmul>(plan, target)), memory_line(plan));
}

std::string plan_schedule(const RunPlan& plan, const Target& target) {
  const std::vector<ScheduleLine> lines = schedule_lines(plan, target);
  size_t width = 0;
  for (const ScheduleLine& line : lines) width = std::max(width, line.op.size());
  std::string text = fmt::format("{:<9}  {:<{}}  {:>8}  {:>9}  {}\n", "phase", "op", width,
                                 "launches", "MiB moved", "kernel");
  for (const ScheduleLine& line : lines) {
    text += fmt::format("{:<9}  {:<{}}  {:>8}  {:>9.0f}  {}{}\n", line.phase, line.op, width,
                        line.launches, line.bytes / kMiB, line.kernel,
                        line.remark.empty() ? "" : "  (" + line.remark + ")");
  }
  return text;
}

std::string plan_sources(const RunPlan& plan, const Target& target) {
  std::set<std::string> seen{""};
  std::string text;
  for (const Schedule* schedule : {&plan.pass, &plan.update, &plan.evaluate, &plan.refresh}) {
    for (const Node& node : schedule->graph.nodes) {
      const auto [source, is_new] = seen.insert(target.source_of(node.op));
      if (is_new) text += fmt::format("//// {}\n{}\n", describe(node), *source);
    }
  }
  return text;
}

void add_plan_facts(const RunPlan& plan, const Target& target, JsonObject& object) {
  JsonObject memory;
  for (size_t region = 0; region < kRegionNames.size(); ++region) {
    const int64_t bytes = plan.region_bytes.at(region);
    if (bytes > 0) memory.add(kRegionNames.at(region), bytes);
  }
  memory.add("activations", plan.arena_bytes);

  const PlanRequest& request = plan.request;
  const std::string attention = joined(kernels_for<op::Attention>(plan, target));
  object.add("parameters", plan.weights.parameters.count())
      .add("vocab", request.model.vocab)
      .add("flops_per_token", plan.flops.model)
      .add("flops_per_token_dense", plan.flops.dense)
      .add("flops_per_token_hardware", plan.flops.hardware)
      .add("flops_per_token_fp8", plan.flops.model_fp8)
      .add("batch_tokens", request.step_sequences * request.length)
      .add("sequence_length", request.length)
      .add("micro_batch", request.micro_batch)
      .add("passes_per_step", plan.passes_per_step())
      .add("recompute", name_of(request.recompute.value_or(Recompute::none)))
      .add("precision", precision_of(plan, target))
      .add("attention", attention)
      .add("kernels", JsonObject()
                          .add("attention", attention)
                          .add("matmul", joined(kernels_for<op::Matmul>(plan, target))))
      .add("peak_bytes", plan.peak_bytes())
      .add("memory", memory);
}

std::vector<JsonObject> schedule_json(const RunPlan& plan, const Target& target) {
  std::vector<JsonObject> objects;
  for (const ScheduleLine& line : schedule_lines(plan, target)) {
    objects.push_back(JsonObject()
                          .add("phase", line.phase)
                          .add("op", line.op)
                          .add("kernel", line.kernel)
                          .add("launches", line.launches)
                          .add("bytes", static_cast<int64_t>(line.bytes)));
    if (!line.remark.empty()) objects.back().add("remark", line.remark);
  }
  return objects;
}

}  // namespace stoker
