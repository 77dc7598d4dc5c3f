#include "backend/gpu_plan/matmul_forms.h"

#include <algorithm>

#include "backend/machine.h"
#include "codegen/epilogue_plan.h"

namespace stoker::cuda {

std::optional<PlainForm> plain_form(const op::Matmul& op) {
  const Body& body = op.body;
  if (!body) return PlainForm{op.out};
  if (op.second_b || body.sinks.size() != 1 || body.sinks[0].kind != Sink::Kind::store) return {};
  PlainForm form{body.sinks[0].to};
  std::vector<int> readers(body.steps.size());
  for (const Step& step : body.steps) {
    if (step.map != ColumnMap{body.cols}) return {};
    for (const int32_t operand : step.in) {
      if (++readers[operand] > 1) return {};
    }
    if (step.op == ir::Op::matmul || step.op == ir::Op::add) continue;
    if (step.op != ir::Op::input) return {};
    const Source& source = body.source_of(step);
    Value& role = step.by_row ? form.residual : form.bias;
    if (role || source != Source{source.value}) return {};
    role = source.value;
  }
  const bool fits =
      form.out.dtype == DType::bf16 &&
      (!form.bias || (form.bias.is_in(Region::master) && form.bias.offset % 8 == 0)) &&
      (!form.residual ||
       (form.residual.dtype == DType::bf16 && form.residual.pitch() == form.out.pitch()));
  return fits ? std::optional(form) : std::nullopt;
}

bool is_fp8_weight_gradient(const op::Matmul& op) {
  return is_fp8(op.a.dtype) && op.layout != MatmulLayout::nt;
}

bool has_hopper_kernels(const GpuCard& card) {
  return card.architecture == 90 && std::ranges::count(planning_build().architectures, "90a") > 0;
}

MatmulKernels kernels_for(const op::Matmul& op, const GpuCard& card, bool deterministic) {
  const bool is_hopper = has_hopper_kernels(card);
  if (is_fp8_weight_gradient(op)) return {.hopper = is_hopper};
  return {plain_form(op).has_value(), is_hopper && codegen::plan_epilogue(op, deterministic)};
}

}  // namespace stoker::cuda
