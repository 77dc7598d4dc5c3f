#include "codegen/code.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/error.h"
#include "kernels/generated/arguments.h"

namespace stoker::codegen {
namespace {

std::string literal(const Step& step) {
  if (step.is_int) return fmt::format("int64_t({}UL)", static_cast<uint64_t>(step.integer));
  const auto value = static_cast<float>(step.number);
  if (!std::isfinite(value))
    return fmt::format("__uint_as_float({:#x})", std::bit_cast<uint32_t>(value));
  return fmt::format("({:#}F)", value);
}

// With {0}, {1} and {2} for the operands.
const char* pattern(ir::Op op, bool on_ints) {
  using enum ir::Op;
  // clang-format off
  switch (op) {
    case add:         return on_ints ? "int64_t(uint64_t({0}) + {1})" : "{0} + {1}";
    case sub:         return on_ints ? "int64_t(uint64_t({0}) - {1})" : "{0} - {1}";
    case mul:         return on_ints ? "int64_t(uint64_t({0}) * {1})" : "{0} * {1}";
    case div:         return "{0} * fast_reciprocal({1})";
    case max:         return "maximum({0}, {1})";
    case min:         return "minimum({0}, {1})";
    case less:        return "{0} < {1} ? 1.0F : 0.0F";
    case equal:       return "{0} == {1} ? 1.0F : 0.0F";
    case select:      return "{0} != 0 ? {1} : {2}";
    case square:      return "{0} * {0}";
    case abs:         return "fabsf({0})";
    case exp2:        return "fast_exp2({0})";
    case expm1:       return "expm1f({0})";
    case log:         return "__logf({0})";
    case tanh:        return "fast_tanh({0})";
    case sigmoid:     return "sigmoid({0})";
    case erf:         return "erff({0})";
    case sqrt:        return "fast_sqrt({0})";
    case rsqrt:       return "fast_rsqrt({0})";
    case sin:         return "fast_sin({0})";
    case cos:         return "fast_cos({0})";
    case floor:       return "floorf({0})";
    case bit_xor:     return "{0} ^ {1}";
    case bit_and:     return "{0} & {1}";
    case shift_right: return "int64_t(uint64_t({0}) >> ({1} & 63))";
    case mod:         return "modulo({0}, {1})";
    case to_float:    return "float({0})";
    case round:       return "round_to_bf16({0})";
    case copy:        return "{0}";
    default:          fail_run("{} is not a scalar op", name_of(op));
  }
  // clang-format on
}

}  // namespace

int Binding::word(const Word& wanted) {
  const auto found = wanted.value ? std::ranges::find(words, wanted) : words.end();
  if (found != words.end()) return static_cast<int>(found - words.begin());
  words.push_back(wanted);
  return static_cast<int>(words.size() - 1);
}

std::string Binding::pointer(Value value, std::string_view type) {
  return fmt::format("body.at<{}>({})", type, word({value}));
}

std::string Binding::number(int64_t value) {
  return fmt::format("int64_t(body.words[{}])", word({{}, value}));
}

std::string Binding::setting(double value) {
  settings.push_back(static_cast<float>(value));
  return fmt::format("body.settings[{}]", settings.size() - 1);
}

bool Binding::fits() const {
  return words.size() <= kernels::BodyArguments::kMostWords &&
         settings.size() <= kernels::BodyArguments::kMostSettings;
}

std::string type_of(const Step& step) { return step.is_int ? "int64_t" : "float"; }

std::string name_in_source(DType type) { return fmt::format("DType::{}", name_of(type)); }

std::string mapped(const ColumnMap& map, const std::string& column) {
  if (map.width() == 1) return "0";
  const std::string roll =
      map.roll_group == 0 ? "" : fmt::format(", {}, {}", map.roll_group, map.roll_by);
  return fmt::format("mapped<{}, {}{}>({})", map.period, map.group, roll, column);
}

std::string expression(const Body& body, const Step& step, const std::vector<std::string>& in,
                       Binding& binding) {
  if (step.op == ir::Op::constant) return literal(step);
  if (step.op == ir::Op::setting) return binding.setting(step.number);
  if (step.op == ir::Op::index) return fmt::format("clamped_index({}, {})", in[0], step.integer);
  const auto operand = [&](size_t number) { return number < in.size() ? in[number] : ""; };
  return fmt::format(fmt::runtime(pattern(step.op, body.steps[step.in.back()].is_int)), operand(0),
                     operand(1), operand(2));
}

std::string position_of(const std::string& row) {
  return fmt::format("int64_t(body.length.remainder(body.first_row + {}))", row);
}

}  // namespace stoker::codegen
