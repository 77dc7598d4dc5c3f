#include "codegen/hoist_scales.h"

#include <algorithm>

namespace stoker::codegen {
namespace {

using ir::Op;

// A step times a uniform one.
struct Scaled {
  int32_t step = -1;
  int32_t factor = -1;
};

class Hoister {
 public:
  explicit Hoister(const op::Matmul& op) : op_(op), result_{op.body} { body().steps.clear(); }

  ScaledBody run() {
    for (const Step& step : op_.body.steps) made_.push_back(translate(step));
    for (Sink& sink : body().sinks) {
      const Scaled value = made_[sink.step];
      const bool keeps_factor = sink.kind == Sink::Kind::cast || sink.kind == Sink::Kind::total;
      sink.step = keeps_factor ? value.step : applied(value);
      result_.factors.push_back(keeps_factor ? value.factor : -1);
    }
    for (Source& source : body().sources) source.scale = {};
    return std::move(result_);
  }

 private:
  Body& body() { return result_.body; }
  const Step& at(int32_t step) { return body().steps[step]; }
  bool is_positive(int32_t factor) const { return factor < 0 || result_.is_nonnegative[factor]; }

  int32_t append(Step step, bool is_nonnegative = false) {
    const auto same = std::ranges::find_if(body().steps, [&](const Step& other) {
      return !step.in.empty() && other.op == step.op && other.in == step.in &&
             other.map == step.map && other.integer == step.integer;
    });
    if (same != body().steps.end()) return static_cast<int32_t>(same - body().steps.begin());
    body().steps.push_back(std::move(step));
    result_.is_nonnegative.push_back(is_nonnegative);
    return static_cast<int32_t>(body().steps.size() - 1);
  }

  int32_t like(int32_t model, Op op, std::vector<int32_t> in, bool is_nonnegative) {
    return append({op, std::move(in), at(model).map, at(model).by_row}, is_nonnegative);
  }

  // `x` decides the shape.
  int32_t times(int32_t x, int32_t factor) {
    if (x < 0 || factor < 0) return std::max(x, factor);
    return like(x, Op::mul, {x, factor}, is_positive(x) && is_positive(factor));
  }

  int32_t applied(const Scaled& value) { return times(value.step, value.factor); }

  int32_t scale_of(Value scale) {
    if (!scale) return -1;
    body().sources.push_back({scale.view(0, 1, 1)});
    return append(
        {Op::input, {}, {body().cols, body().cols}, false, false, std::ssize(body().sources) - 1},
        true);
  }

  Scaled translate(Step step) {
    if (step.op == Op::matmul) {
      if (product_scale_ < 0) product_scale_ = times(scale_of(op_.a_scale), scale_of(op_.b_scale));
      return {append(step), product_scale_};
    }
    if (step.op == Op::input) {
      const Value scale = op_.body.source_of(step).scale;
      return {append(step), scale_of(scale)};
    }
    if (step.in.empty())
      return {append(step, step.op == Op::constant && !step.is_int && step.number >= 0)};

    const Scaled x = made_[step.in[0]];
    const auto with = [&](std::vector<int32_t> in, bool is_nonnegative) {
      step.in = std::move(in);
      return append(step, is_nonnegative);
    };
    const bool is_wide = step.by_row && step.map.group == 1 && !step.is_int;
    if (is_wide && step.op == Op::mul) return product(step, x, made_[step.in[1]]);
    if (is_wide && step.op == Op::square) return {with({x.step}, true), times(x.factor, x.factor)};
    if (is_wide && step.op == Op::copy) return {with({x.step}, is_positive(x.step)), x.factor};
    if (is_wide && step.op == Op::sqrt && is_positive(x.factor)) {
      return {with({x.step}, true), x.factor < 0 ? -1 : like(x.factor, Op::sqrt, {x.factor}, true)};
    }
    if (is_wide && step.op == Op::max && is_positive(x.factor)) {
      const int32_t limit = made_[step.in[1]].step;
      if (at(limit).op == Op::constant && at(limit).number == 0)
        return {with({x.step, limit}, true), x.factor};
    }
    if (step.op == Op::row_sum) return {times(with({x.step}, false), x.factor)};

    std::vector<int32_t> in;
    for (const int32_t operand : step.in) in.push_back(applied(made_[operand]));
    return {with(in, false)};
  }

  Scaled product(Step step, Scaled x, Scaled y) {
    const auto is_wide = [&](const Scaled& one) {
      return at(one.step).by_row && at(one.step).map.group == 1;
    };
    if (!is_wide(x)) std::swap(x, y);
    const int32_t factor = times(x.factor, y.factor);
    if (is_wide(x) && at(y.step).is_uniform()) return {x.step, times(y.step, factor)};
    // A value for each row takes the factor for next to nothing.
    const bool takes_factor = at(y.step).map.group > 1;
    step.in = {x.step, takes_factor ? times(y.step, factor) : y.step};
    return {append(step), takes_factor ? -1 : factor};
  }

  const op::Matmul& op_;
  ScaledBody result_;
  std::vector<Scaled> made_;
  int32_t product_scale_ = -1;
};

}  // namespace

ScaledBody hoist_scales(const op::Matmul& op) { return Hoister(op).run(); }

}  // namespace stoker::codegen
