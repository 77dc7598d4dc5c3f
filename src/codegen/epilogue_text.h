#pragma once

#include <algorithm>
#include <map>

#include "codegen/code.h"
#include "codegen/epilogue_plan.h"
#include "kernels/sm90/gemm/tiles.h"

namespace stoker::codegen {

// How an epilogue's source names and loads a plan's steps, which all of its parts must agree on.
class EpilogueText {
 public:
  EpilogueText(const EpiloguePlan& plan, Code& code, Text& text)
      : plan_(plan), body_(plan.body()), across_(plan.boxes_across()), code_(code), text_(text) {}

 protected:
  const Step& step_at(int32_t step) const { return body_.steps[step]; }
  StepKind kind(int32_t step) const { return plan_.kinds[step]; }
  bool spans_tiles() const { return plan_.exchanged_sums > 0; }
  Binding& binding() { return code_.binding; }

  std::vector<int32_t> steps_of(StepKind wanted) const {
    std::vector<int32_t> steps;
    for (int32_t step = 0; step < std::ssize(body_.steps); ++step) {
      if (kind(step) == wanted) steps.push_back(step);
    }
    return steps;
  }

  bool has_sides() const { return !steps_of(StepKind::side).empty(); }

  bool is_taken(size_t pass, int32_t side) const {
    return side >= 0 && kind(side) == StepKind::side && !(side == plan_.held && pass == 1);
  }

  // How many values a narrow step has in each of a tile's rows.
  int64_t groups_of(int32_t step) const {
    return step_at(step).map.group == kernels::sm90::kBoxColumns &&
                   body_.cols > kernels::sm90::kBoxColumns
               ? across_
               : 1;
  }

  bool repeats_in_tile(int32_t vector) const {
    return plan_.tile_cols % step_at(vector).map.period == 0;
  }

  // Side inputs and further results take the registers that would hold it during the main loop.
  bool is_loaded_early(int32_t vector) const {
    const auto is_wide = [&](const Sink& sink) { return kind(sink.step) != StepKind::narrow; };
    return repeats_in_tile(vector) || (!has_sides() && steps_of(StepKind::vector).size() == 1 &&
                                       std::ranges::count_if(body_.sinks, is_wide) == 1);
  }

  bool is_total(size_t sink) const { return body_.sinks[sink].kind == Sink::Kind::total; }

  static bool is_column_total(const Sink& sink) {
    return sink.kind == Sink::Kind::total && sink.to.cols > 1;
  }
  size_t map_of(Value value, bool is_transposed = false) {
    auto& matrices = code_.matrices;
    const auto known = std::ranges::find(matrices, value, &Code::Matrix::value);
    if (known != matrices.end()) return known - matrices.begin();
    matrices.push_back({value, is_transposed});
    return matrices.size() - 1;
  }

  std::string factor_of(size_t sink) const {
    const int32_t factor = plan_.scaled.factors[sink];
    return factor < 0 ? "1.0F" : fmt::format("v{}", factor);
  }

  // The two columns that this lane has among the eight from `first` in the tile.
  std::string pair_load(int32_t vector, const std::string& first) {
    const Step& step = step_at(vector);
    const bool is_straight = step.map.period % plan_.tile_cols == 0 && step.map.roll_group == 0;
    const std::string pair =
        repeats_in_tile(vector) ? mapped(step.map, first) + " / 2"
        : is_straight ? fmt::format("{} / 2 + ({}) / 2", mapped(step.map, "column"), first)
                      : mapped(step.map, "column + " + first) + " / 2";
    return fmt::format("load_pair({} + lane_index() % 4 + {})",
                       binding().pointer(body_.source_of(step).value, "const float2"), pair);
  }

  // How a step is spelt where r, box and j are in scope.
  std::string read(int32_t step) const {
    if (kind(step) == StepKind::uniform) return fmt::format("v{}", step);
    if (kind(step) == StepKind::narrow)
      return fmt::format("v{}[r][{}]", step, groups_of(step) > 1 ? "box" : "0");
    return spellings_.at(step);
  }

  std::string computed(int32_t step) {
    const Step& one = step_at(step);
    if (one.op == ir::Op::column) return "0";
    std::vector<std::string> in;
    for (const int32_t operand : one.in) in.push_back(read(operand));
    if (one.op == ir::Op::sigmoid && kind(step) == StepKind::wide)
      return fmt::format("fast_sigmoid({})", in[0]);
    return expression(body_, one, in, binding());
  }

  void flush_column_totals() {
    for (size_t number = 0; number < body_.sinks.size(); ++number) {
      const Sink& sink = body_.sinks[number];
      if (!is_column_total(sink)) continue;
      text_.line("total{}.flush<{}>(summed_column, {}, {}, {});", number, across_,
                 binding().pointer(sink.to, "float"), body_.cols, factor_of(number));
    }
  }

  const EpiloguePlan& plan_;
  const Body& body_;
  int64_t across_;
  Code& code_;
  Text& text_;
  std::map<int32_t, std::string> spellings_;
};

// Writes the member function that takes a finished tile through the body.
void write_finish_tile(const EpiloguePlan& plan, Code& code, Text& text);

}  // namespace stoker::codegen
