#include "bindings/python/graph.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings/python/bindings.h"
#include "core/error.h"
#include "ir/expr.h"
#include "ir/op_names.h"

namespace stoker::python {
namespace {

using ir::Expr;
using ir::Op;
using Shared = std::shared_ptr<Draft>;
using Operand = std::variant<DraftExpr, int64_t, double>;

Expr within(const Draft& draft, const DraftExpr& x) {
  if (x.draft.get() != &draft) fail_input("an Expr of one Graph was used in another");
  return {&x.draft->outline.graph, x.id};
}

Expr plain(const DraftExpr& x) { return within(*x.draft, x); }

DraftExpr applied(const Shared& draft, Op op, const std::vector<Operand>& operands) {
  std::vector<ir::Operand> all;
  for (const Operand& one : operands) {
    if (const auto* x = std::get_if<DraftExpr>(&one)) all.emplace_back(within(*draft, *x));
    if (const auto* integer = std::get_if<int64_t>(&one)) all.emplace_back(*integer);
    if (const auto* number = std::get_if<double>(&one)) all.emplace_back(*number);
  }
  return {draft, ir::apply(op, all).id};
}

DraftExpr applied_by_name(const Shared& draft, const std::string& name,
                          const std::vector<Operand>& operands) {
  const std::optional<Op> op = ir::op_named(name);
  if (!op || operands.empty() || operand_count(*op) != operands.size()) {
    fail_input("no scalar op is called '{}' and takes {} operands", name, operands.size());
  }
  return applied(draft, *op, operands);
}

Expr input_node(Draft& draft, int64_t number) {
  const Outline::Input& input = draft.outline.inputs[number];
  return make(draft.outline.graph, {.op = Op::input,
                                    .shape = input.shape,
                                    .a = number,
                                    .is_int = input.dtype == DType::i64,
                                    .name = input.name});
}

DraftExpr add_input(const Shared& draft, int64_t rows, int64_t cols, const std::string& dtype,
                    bool needs_gradient, const std::string& name) {
  const Outline::Input input{{rows, cols}, dtype_named(dtype), needs_gradient, name};
  if ((rows < 1 && rows != ir::kTokens) || cols < 1) {
    fail_input("the input {} is ({}, {}), which has no elements", name, rows, cols);
  }
  if (needs_gradient && input.dtype == DType::i64) {
    fail_input("the input {} holds integers, which have no gradient", name);
  }
  draft->outline.inputs.push_back(input);
  return {draft, input_node(*draft, std::ssize(draft->outline.inputs) - 1).id};
}

Expr seeds_of(const Shared& draft) {
  const int64_t number = draft->seeds.value_or(std::ssize(draft->outline.inputs));
  if (!draft->seeds) add_input(draft, ir::kTokens, 1, "int64", false, "seed");
  draft->seeds = number;
  return input_node(*draft, number);
}

DraftExpr random_numbers(const Shared& draft, int64_t cols) {
  return {draft, uniform(seeds_of(draft), cols).id};
}

DraftExpr fixed_table(const Shared& draft, const std::vector<float>& values, int64_t rows) {
  if (rows < 1 || std::ssize(values) % rows != 0) {
    fail_input("a table's {} values do not make {} rows", values.size(), rows);
  }
  ir::Node node = table(draft->outline.graph, values).node();
  node.shape = {rows, std::ssize(values) / rows};
  return {draft, draft->outline.graph.add(node)};
}

// Another graph's result, computed in this one from `inputs`, which leave out that graph's seeds.
DraftExpr inlined(const Shared& draft, const DraftExpr& result, std::vector<DraftExpr> inputs) {
  const Outline other = outline_with(*result.draft, {result});
  if (const std::optional<int64_t> seeds = result.draft->seeds;
      seeds && *seeds <= std::ssize(inputs)) {
    inputs.insert(inputs.begin() + *seeds, {draft, seeds_of(draft).id});
  }
  ir::Graph& graph = draft->outline.graph;
  const ir::Origin before = graph.origin;
  const std::vector<bool> live = other.graph.live();
  std::vector<ir::Id> made(other.graph.size());
  for (ir::Id id = 0; id < other.graph.size(); ++id) {
    if (!live[id]) continue;
    ir::Node node = other.graph[id];
    graph.origin = node.origin;
    for (ir::Id& operand : node.in) operand = made[operand];
    if (node.op == Op::input) {
      const Expr given = within(*draft, inputs.at(node.a));
      if (given.shape() != node.shape || given.node().is_int != node.is_int) {
        fail_input("input {} is {}, or of another type", node.a, to_string(node.shape));
      }
      made[id] = given.id;
    } else if (node.op == Op::table) {
      const auto first = other.graph.tables.begin() + node.a;
      const auto [rows, cols] = node.shape;
      made[id] = fixed_table(draft, {first, first + rows * cols}, rows).id;
    } else {
      made[id] = graph.add(node);
    }
  }
  graph.origin = before;
  return {draft, made[result.id]};
}

DraftExpr product(const DraftExpr& x, const DraftExpr& weight) {
  const Expr w = within(*x.draft, weight);
  const std::string name = w.node().name;
  const int64_t uses = ++x.draft->matmuls[name];
  return {x.draft, matmul(plain(x), w, fmt::format("{}#{}", name, uses)).id};
}

// A method from a function of an Expr and some numbers.
template <typename... Numbers>
auto method(Expr (*function)(Expr, Numbers...)) {
  return [function](const DraftExpr& x, Numbers... numbers) {
    return DraftExpr{x.draft, function(plain(x), numbers...).id};
  };
}

template <typename... Numbers>
auto leaf(Expr (*function)(ir::Graph&, Numbers...)) {
  return [function](const Shared& draft, Numbers... numbers) {
    return DraftExpr{draft, function(draft->outline.graph, numbers...).id};
  };
}

void add_arithmetic(nb::class_<DraftExpr>& expr) {
  const auto binary = [&](const char* name, Op op, bool swaps) {
    expr.def(name, [op, swaps](const DraftExpr& x, const Operand& y) {
      return swaps ? applied(x.draft, op, {y, x}) : applied(x.draft, op, {x, y});
    });
  };
  for (const auto& [name, op] : {std::pair{"add", Op::add},
                                 {"sub", Op::sub},
                                 {"mul", Op::mul},
                                 {"truediv", Op::div},
                                 {"mod", Op::mod},
                                 {"xor", Op::bit_xor},
                                 {"and", Op::bit_and},
                                 {"rshift", Op::shift_right}}) {
    binary(fmt::format("__{}__", name).c_str(), op, false);
    binary(fmt::format("__r{}__", name).c_str(), op, true);
  }
  binary("__lt__", Op::less, false);
  binary("__gt__", Op::less, true);
  binary("equal", Op::equal, false);
  binary("maximum", Op::max, false);
  binary("minimum", Op::min, false);
  expr.def("__neg__", [](const DraftExpr& x) { return DraftExpr{x.draft, (-plain(x)).id}; });
  expr.def("where", [](const DraftExpr& holds, const Operand& x, const Operand& y) {
    return applied(holds.draft, Op::select, {holds, x, y});
  });
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Expr (*)(Expr)>>{{"square", ir::square},
                                                                     {"abs", ir::abs},
                                                                     {"exp", ir::exp},
                                                                     {"exp2", ir::exp2},
                                                                     {"expm1", ir::expm1},
                                                                     {"log", ir::log},
                                                                     {"tanh", ir::tanh},
                                                                     {"sigmoid", ir::sigmoid},
                                                                     {"erf", ir::erf},
                                                                     {"sqrt", ir::sqrt},
                                                                     {"rsqrt", ir::rsqrt},
                                                                     {"sin", ir::sin},
                                                                     {"cos", ir::cos},
                                                                     {"floor", ir::floor},
                                                                     {"sign", ir::sign},
                                                                     {"rounded", ir::rounded},
                                                                     {"detach", ir::detach},
                                                                     {"to_float", ir::as_float}}) {
    expr.def(name, method(function));
  }
}

void add_expr(nb::module_& module) {
  nb::class_<DraftExpr> expr(module, "Expr");
  add_arithmetic(expr);
  expr.def_ro("id", &DraftExpr::id)
      .def_prop_ro("rows", [](const DraftExpr& x) { return plain(x).shape().rows; })
      .def_prop_ro("cols", [](const DraftExpr& x) { return plain(x).cols(); })
      .def_prop_ro("is_int", [](const DraftExpr& x) { return plain(x).node().is_int; })
      .def("sum", method(ir::sum), nb::arg("group") = 0)
      .def("mean", method(ir::mean), nb::arg("group") = 0)
      .def("largest", method(ir::largest), nb::arg("group") = 0)
      .def("total", method(ir::total))
      .def("tile", method(ir::tile))
      .def("roll", method(ir::roll))
      .def("slice", method(ir::slice))
      .def("pad", method(ir::pad))
      .def("shift", method(ir::shift), nb::arg("by") = 1)
      .def("running_sum", method(ir::running_sum))
      .def("running_max", method(ir::running_max))
      .def("as_index", method(ir::as_index))
      .def("matmul", product)
      .def("broadcast",
           [](const DraftExpr& x, int64_t rows, int64_t cols) {
             return DraftExpr{x.draft, broadcast(plain(x), {rows, cols}).id};
           })
      .def("gather",
           [](const DraftExpr& table, const DraftExpr& rows) {
             return DraftExpr{table.draft, gather(plain(table), within(*table.draft, rows)).id};
           })
      .def(
          "attention",
          [](const DraftExpr& q, const DraftExpr& k, const DraftExpr& v, int64_t head_size,
             int64_t window, const std::optional<DraftExpr>& first_keys) {
            const Draft& draft = *q.draft;
            return DraftExpr{
                q.draft, attention(plain(q), within(draft, k), within(draft, v), head_size, window,
                                   first_keys ? within(draft, *first_keys) : Expr{})
                             .id};
          },
          nb::arg("k"), nb::arg("v"), nb::arg("head_size"), nb::arg("window"),
          nb::arg("first_keys") = nb::none())
      .def(
          "head_loss",
          [](const DraftExpr& x, const DraftExpr& weight, const DraftExpr& targets, double cap,
             int64_t vocab) {
            const Expr w = within(*x.draft, weight);
            return DraftExpr{x.draft, head_loss(plain(x), w, within(*x.draft, targets),
                                                vocab > 0 ? vocab : w.shape().rows, cap)
                                          .id};
          },
          nb::arg("weight"), nb::arg("targets"), nb::arg("cap") = 0.0, nb::arg("vocab") = 0);
}

}  // namespace

DType dtype_named(const std::string& name) {
  if (name == "f32") return DType::f32;
  if (name == "bf16") return DType::bf16;
  if (name != "int64") fail_input("'{}' is no type of a region; use f32, bf16 or int64", name);
  return DType::i64;
}

Outline outline_with(const Draft& draft, const std::vector<DraftExpr>& results) {
  Outline outline = draft.outline;
  outline.graph.origin = {};
  for (const DraftExpr& result : results) outline.graph.roots.push_back(within(draft, result).id);
  return outline;
}

void add_graph(nb::module_& module) {
  add_expr(module);
  nb::class_<Draft>(module, "Graph")
      .def(nb::init<>())
      .def_prop_rw(
          "label", [](const Draft& draft) { return draft.outline.graph.origin.label; },
          [](Draft& draft, std::string label) {
            draft.outline.graph.origin.label = std::move(label);
          })
      .def_prop_rw(
          "layer", [](const Draft& draft) { return draft.outline.graph.origin.layer; },
          [](Draft& draft, int32_t layer) { draft.outline.graph.origin.layer = layer; })
      .def_ro("seeds", &Draft::seeds)
      .def("input", add_input, nb::arg("rows"), nb::arg("cols"), nb::arg("dtype"),
           nb::arg("needs_gradient") = false, nb::arg("name") = "")
      .def("constant", leaf(ir::constant))
      .def("setting", leaf(ir::setting))
      .def("position", leaf(ir::position))
      .def("column", leaf(ir::column))
      .def("random", random_numbers)
      .def("apply", applied_by_name)
      .def("integer",
           [](const Shared& draft, int64_t value) {
             return DraftExpr{draft, draft->outline.graph.add({.a = value, .is_int = true})};
           })
      .def("table", fixed_table, nb::arg("values"), nb::arg("rows") = 1)
      .def("inline", inlined)
      .def("concat",
           [](const Shared& draft, const std::vector<DraftExpr>& parts) {
             std::vector<Expr> all;
             all.reserve(parts.size());
             for (const DraftExpr& part : parts) all.push_back(within(*draft, part));
             return DraftExpr{draft, ir::concat(all).id};
           })
      .def("text",
           [](const Draft& draft, const std::vector<DraftExpr>& results) {
             return to_string(outline_with(draft, results).graph);
           })
      .def("inputs", [](const Draft& draft) {
        std::vector<std::tuple<int64_t, int64_t, std::string, bool, std::string>> all;
        for (const auto& [shape, dtype, needs_gradient, name] : draft.outline.inputs) {
          all.emplace_back(shape.rows, shape.cols, dtype == DType::i64 ? "int64" : name_of(dtype),
                           needs_gradient, name);
        }
        return all;
      });
}

}  // namespace stoker::python
