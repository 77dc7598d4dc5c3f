#include "formats/stored_graph.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "core/error.h"
#include "ir/op_names.h"

namespace stoker {
namespace {

using ir::Op;

constexpr int64_t kGraphVersion = 1;
constexpr int64_t kLargestSize = int64_t{1} << 31;
constexpr size_t kFloatDigits = 8;
constexpr std::array kRoles{"embedding", "head", "matrix", "vector"};

JsonObject json_of(const ir::Node& node) {
  JsonObject object;
  object.add("op", name_of(node.op)).add("shape", std::vector{node.shape.rows, node.shape.cols});
  if (!node.in.empty()) object.add("in", node.in);
  if (node.a != 0) object.add("a", node.a);
  if (node.b != 0) object.add("b", node.b);
  // As text, since JSON has no infinity.
  if (std::bit_cast<uint64_t>(node.number) != 0)
    object.add("number", fmt::format("{}", node.number));
  if (node.is_int) object.add("is_int", true);
  if (!node.name.empty()) object.add("name", node.name);
  if (!node.origin.label.empty()) object.add("label", node.origin.label);
  if (node.origin.layer >= 0) object.add("layer", node.origin.layer);
  return object;
}

JsonObject json_of(const CapturedModel::Block& block) {
  std::vector<JsonObject> parts;
  parts.reserve(block.parts.size());
  for (const Parameter& part : block.parts) {
    parts.push_back(JsonObject()
                        .add("name", part.name)
                        .add("shape", part.shape)
                        .add("role", kRoles.at(static_cast<size_t>(part.role))));
  }
  return JsonObject().add("parts", parts).add("rows", block.rows);
}

template <typename Value>
JsonObject json_of(const std::map<std::string, Value>& members) {
  JsonObject object;
  for (const auto& [name, value] : members) object.add(name, value);
  return object;
}

void require(bool holds, std::string_view what) {
  if (!holds) fail_input("{} is wrong", what);
}

template <typename T>
T need(const std::optional<T>& value, std::string_view what) {
  if (!value) fail_input("{} is missing", what);
  return *value;
}

std::vector<int64_t> integers(const JsonView& list) {
  std::vector<int64_t> all;
  for (const JsonView& one : list.elements()) all.push_back(need(one.integer(), "a number"));
  return all;
}

bool is_size(int64_t size) { return size >= 1 && size < kLargestSize; }

CapturedModel::Block read_block(const JsonView& json) {
  CapturedModel::Block block{.rows = json["rows"].integer().value_or(0)};
  for (const JsonView& part : json["parts"].elements()) {
    const std::vector<int64_t> shape = integers(part["shape"]);
    const auto role = std::ranges::find(kRoles, need(part["role"].text(), "a role"));
    require(role != kRoles.end(), "a role");
    require(!shape.empty() && shape.size() <= 2 && std::ranges::all_of(shape, is_size), "a shape");
    // Benchmarks draw weights of their own.
    block.parts.push_back({need(part["name"].text(), "a name"), shape,
                           static_cast<Role>(role - kRoles.begin()), normal_init(0.02)});
    require(block.parts.back().cols() == block.parts.front().cols(), "a shape");
  }
  require(!block.parts.empty() && block.rows < kLargestSize, "a block");
  return block;
}

CapturedModel::Group read_group(const JsonView& json) {
  CapturedModel::Group group{need(json["optimizer"].text(), "a group's optimizer")};
  for (const JsonView& name : json["parameters"].elements()) {
    group.parameters.push_back(need(name.text(), "a name"));
  }
  for (const auto& [name, value] : json["numbers"].members()) {
    group.numbers[name] = need(value.number(), name);
  }
  return group;
}

// Whether a kernel can use these as row numbers below `count` without a check.
bool is_below(const Expr& rows, int64_t count) {
  const ir::Node& node = rows.node();
  if (node.op == Op::input) return node.a == kTokensInput && node.b <= count;
  return node.op == Op::index && node.a <= count;
}

// What the builder makes of a node's operands, which it checks.
Expr rebuilt(ir::Graph& graph, const ir::Node& node) {
  const auto in = [&](size_t operand) {
    require(operand < node.in.size(), "the number of operands");
    return Expr{&graph, node.in[operand]};
  };
  const int64_t cols = node.shape.cols;
  if (const size_t count = ir::operand_count(node.op); count > 0) {
    require(node.in.size() == count, "the number of operands");
    std::vector<ir::Operand> operands;
    for (size_t operand = 0; operand < count; ++operand) operands.emplace_back(in(operand));
    return ir::apply(node.op, operands);
  }
  // clang-format off
  switch (node.op) {
    case Op::position: return position(graph);
    case Op::column:   return column(graph, cols);
    case Op::to_float: return as_float(in(0));
    case Op::index:    return as_index(in(0), node.a);
    case Op::copy:     return broadcast(in(0), node.shape);
    case Op::row_sum:
    case Op::row_max:  return sum(in(0), in(0).cols() / cols);
    case Op::total:    return total(in(0));
    case Op::tile:     return tile(in(0), cols);
    case Op::roll:     require(node.b >= 0 && node.b < node.a, "a roll");
                       return roll(in(0), node.a, node.b);
    case Op::slice:    return slice(in(0), node.a, cols);
    case Op::pad:      return pad(in(0), node.a, cols);
    case Op::shift:    return shift(in(0), node.a);
    case Op::scan_sum:
    case Op::scan_max: return running_sum(in(0));
    case Op::gather:   require(is_below(in(1), in(0).shape().rows), "a gather's range");
                       return gather(in(0), in(1));
    case Op::matmul:   require(node.a == 0 && node.b == 0, "a matmul's layout");
                       return matmul(in(0), in(1), node.name);
    case Op::attention:
      return attention(in(0), in(1), in(2), node.a, node.b, node.in.size() > 3 ? in(3) : Expr{});
    case Op::head_loss:
      require(in(2).node().op == Op::min && in(2).in(1).node().a < node.a, "a target's range");
      return head_loss(in(0), in(1), in(2), node.a, node.number);
    case Op::concat: {
      std::vector<Expr> parts;
      for (size_t part = 0; part < node.in.size(); ++part) parts.push_back(in(part));
      return concat(parts);
    }
    default: fail_input("a model has no {}", name_of(node.op));
  }
  // clang-format on
}

void check(ir::Graph& graph, const ir::Node& node, const CapturedModel& model, int64_t weights) {
  const auto [rows, cols] = node.shape;
  require((rows == ir::kTokens || is_size(rows)) && is_size(cols), "a shape");
  if (node.op == Op::parameter || node.op == Op::table) {
    const int64_t size = node.op == Op::table ? std::ssize(graph.tables) : weights;
    require(rows > 0 && node.a >= 0 && node.a <= size - rows * cols, "the place of some values");
  } else if (node.op == Op::input) {
    require(node.a >= 0 && node.a < kModelInputs && node.is_int &&
                node.shape == ir::Shape{ir::kTokens, 1} &&
                node.b == (node.a == kTokensInput ? model.vocab : 0),
            "an input");
  } else if (node.op == Op::constant || node.op == Op::setting) {
    require(node.shape == ir::Shape{}, "a number's shape");
  } else {
    const Expr built = rebuilt(graph, node);
    require(built.shape() == node.shape && built.node().is_int == node.is_int, "a shape");
  }
}

void read_graph(const JsonView& json, CapturedModel& model) {
  ir::Graph& graph = model.graph;
  const std::string digits = need(json["tables"].text(), "the tables");
  for (size_t at = 0; at + kFloatDigits <= digits.size(); at += kFloatDigits) {
    uint32_t bits = 0;
    std::from_chars(&digits[at], &digits[at + kFloatDigits], bits, 16);
    graph.tables.push_back(std::bit_cast<float>(bits));
  }
  const int64_t weights = model.parameters().padded_size();
  std::vector<ir::Id> ids;
  const auto ids_of = [&](const JsonView& list) {
    std::vector<ir::Id> found;
    for (const int64_t number : integers(list)) {
      require(number >= 0 && number < std::ssize(ids), "a node's number");
      found.push_back(ids[number]);
    }
    return found;
  };
  for (const JsonView& one : json["nodes"].elements()) {
    const std::vector<int64_t> shape = integers(one["shape"]);
    require(shape.size() == 2, "a shape");
    ir::Node node{.op = need(ir::op_named(one["op"].text().value_or("")), "a known op"),
                  .in = ids_of(one["in"]),
                  .shape = {shape[0], shape[1]},
                  .a = one["a"].integer().value_or(0),
                  .b = one["b"].integer().value_or(0),
                  .is_int = one["is_int"].boolean().value_or(false),
                  .name = one["name"].text().value_or("")};
    const std::string number = one["number"].text().value_or("0");
    std::from_chars(number.data(), number.data() + number.size(), node.number);
    graph.origin = {.layer = static_cast<int32_t>(one["layer"].integer().value_or(-1)),
                    .label = one["label"].text().value_or("")};
    check(graph, node, model, weights);
    ids.push_back(graph.add(node));
  }
  graph.roots = ids_of(json["losses"]);
  const auto is_loss = [&](ir::Id id) { return graph[id].shape == ir::Shape{ir::kTokens, 1}; };
  require(graph.roots.size() == 2 && std::ranges::all_of(graph.roots, is_loss), "a loss");
}

}  // namespace

std::string stored_graph(const CapturedModel& model) {
  const std::vector<bool> live = model.graph.live();
  std::vector<ir::Id> numbers(model.graph.size());
  std::vector<JsonObject> nodes, blocks, groups;
  for (ir::Id id = 0; id < model.graph.size(); ++id) {
    if (!live[id]) continue;
    ir::Node node = model.graph[id];
    for (ir::Id& operand : node.in) operand = numbers[operand];
    numbers[id] = static_cast<ir::Id>(nodes.size());
    nodes.push_back(json_of(node));
  }
  for (const CapturedModel::Block& block : model.blocks) blocks.push_back(json_of(block));
  for (const auto& [optimizer, parameters, own] : model.groups) {
    groups.push_back(JsonObject()
                         .add("optimizer", optimizer)
                         .add("parameters", parameters)
                         .add("numbers", json_of(own)));
  }
  std::string tables;
  for (const float value : model.graph.tables) {
    tables += fmt::format("{:08x}", std::bit_cast<uint32_t>(value));
  }
  return JsonObject()
      .add("version", kGraphVersion)
      .add("settings", json_of(model.settings))
      .add("vocab", model.vocab)
      .add("context", model.context)
      .add("blocks", blocks)
      .add("groups", groups)
      .add("nodes", nodes)
      .add("losses",
           std::vector{numbers[model.graph.roots.at(0)], numbers[model.graph.roots.at(1)]})
      .add("tables", tables)
      .line();
}

CapturedModel read_stored_graph(std::string_view text, const std::string& source) {
  const JsonView json = JsonView::parse(text, source);
  if (const int64_t version = json["version"].integer().value_or(0); version != kGraphVersion) {
    fail_input("{} holds a graph of version {}, and this stoker reads {}; upgrade it", source,
               version, kGraphVersion);
  }
  try {
    CapturedModel model{.vocab = need(json["vocab"].integer(), "the vocabulary"),
                        .context = need(json["context"].integer(), "the context")};
    for (const auto& [name, value] : json["settings"].members()) {
      model.settings[name] = need(value.text(), name);
    }
    for (const JsonView& block : json["blocks"].elements())
      model.blocks.push_back(read_block(block));
    for (const JsonView& group : json["groups"].elements())
      model.groups.push_back(read_group(group));
    read_graph(json, model);
    return model;
  } catch (const InputError& error) {
    fail_input("{} holds a damaged graph: {}", source, error.what());
  }
}

}  // namespace stoker
