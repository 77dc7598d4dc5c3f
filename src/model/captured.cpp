#include "model/captured.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "ir/rewriter.h"
#include "model/model_hash.h"

namespace stoker {
namespace {

constexpr size_t kMostLines = 3;

TracedModel with_root(const ModelConfig& config, size_t root) {
  const CapturedModel& model = *config.captured;
  if (!model.is_traced()) fail_input("module.file is read only by train, plan and sweep");
  if (config.vocab != model.vocab || config.context > model.context) {
    fail_input(
        "this model was captured for a vocabulary of {} and a context of {}; name its file again "
        "to use it with {} and {}",
        model.vocab, model.context, config.vocab, config.context);
  }
  ir::Graph graph = model.graph;
  graph.roots = {graph.roots.at(root)};
  ir::Rewriter rewriter(graph);
  TracedModel traced{rewriter.run([&](ir::Id id) { return rewriter.copy(id); }),
                     model.parameters()};
  // Training's inputs are laid out for evaluation too.
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op == ir::Op::input) traced.graph.add(graph[id]);
  }
  return traced;
}

std::string parameter_lines(const TracedModel& model, const TracedModel& other, const char* start) {
  std::string lines;
  size_t count = 0;
  for (const Parameter& one : model.parameters.list()) {
    const auto is_same = [&](const Parameter& twin) {
      return twin.name == one.name && twin.shape == one.shape;
    };
    if (std::ranges::any_of(other.parameters.list(), is_same) || ++count > kMostLines) continue;
    lines +=
        fmt::format("\n  {} the parameter {} ({})", start, one.name, fmt::join(one.shape, ", "));
  }
  return count > kMostLines ? fmt::format("{}, and {} more", lines, count - kMostLines) : lines;
}

bool is_number(const ir::Node& node) {
  return node.op == ir::Op::constant || node.op == ir::Op::setting;
}

std::string text_of(const ir::Graph& graph, const ir::Node& node) {
  std::vector<std::string> operands;
  for (const ir::Id id : node.in) {
    const ir::Node& operand = graph[id];
    operands.push_back(!is_number(operand) ? name_of(operand.op)
                       : operand.is_int    ? std::to_string(operand.a)
                                           : fmt::format("{:.7g}", operand.number));
  }
  if (node.op == ir::Op::attention) operands.push_back(fmt::format("window {}", node.b));
  if (node.op == ir::Op::head_loss) operands.push_back(fmt::format("cap {}", node.number));
  return fmt::format("{}({}){}", name_of(node.op), fmt::join(operands, ", "),
                     node.origin.label.empty() ? "" : " at " + node.origin.label);
}

// The nodes where `model` first leaves `other`: all that they read is in both.
std::string node_lines(const TracedModel& model, const TracedModel& other, const char* start) {
  const std::vector<uint64_t> own = node_hashes(model), theirs = node_hashes(other);
  const std::set<uint64_t> known(theirs.begin(), theirs.end());
  const auto is_known = [&](ir::Id id) {
    return known.contains(own[id]) || is_number(model.graph[id]);
  };
  std::set<std::string> seen;
  std::string lines;
  for (ir::Id id = 0; id < model.graph.size() && seen.size() < kMostLines; ++id) {
    if (is_known(id) || !std::ranges::all_of(model.graph[id].in, is_known)) continue;
    const std::string text = text_of(model.graph, model.graph[id]);
    if (seen.insert(text).second) lines += fmt::format("\n  {} {}", start, text);
  }
  return lines;
}

}  // namespace

Parameters CapturedModel::parameters() const {
  Parameters all;
  for (const Block& block : blocks) all.add(block.parts, block.rows);
  return all;
}

TracedModel captured_definition(const ModelConfig& config) { return with_root(config, 0); }

TracedModel trace_for_evaluation(const ModelConfig& config) {
  return config.captured ? with_root(config, 1) : trace(config);
}

std::string describe_changes(const ModelConfig& before, const ModelConfig& now) {
  if (!before.captured) return "\n  it did not come from PyTorch";
  const TracedModel first = trace(before), second = trace(now);
  const std::string parameters =
      parameter_lines(first, second, "it had") + parameter_lines(second, first, "it now has");
  if (!parameters.empty()) return parameters;
  return node_lines(first, second, "it computed") + node_lines(second, first, "it now computes");
}

}  // namespace stoker
