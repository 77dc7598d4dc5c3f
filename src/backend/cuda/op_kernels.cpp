#include "backend/cuda/op_kernels.h"

#include "codegen/row_kernel.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "kernels/portable/ops/convert.h"
#include "kernels/portable/ops/cross_entropy.h"
#include "kernels/portable/ops/lookups.h"
#include "kernels/portable/ops/muon.h"
#include "kernels/portable/ops/odds_loss.h"
#include "kernels/portable/ops/quantize.h"
#include "kernels/portable/ops/sort.h"
#include "kernels/portable/ops/sums.h"

namespace stoker::cuda {

static_assert(op::Muon::kMostMatrices <= kernels::Muon::kMostMatrices);
static_assert(op::Convert::kMostMembers <= kernels::kMostConversions);
static_assert(op::QuantizeGroup::kMostMembers <= kernels::kLargestQuantizeGroup);

void launch(const op::Rows& op, const LaunchContext& context) {
  const Body& body = op.body;
  const codegen::RowPlan plan = codegen::plan_rows(body).value();
  int64_t down = plan.most_blocks_down;
  if (body.find(Sink::Kind::total) != nullptr) {  // blocks then stay, so a second wave would idle
    const int resident = context.kernel->resident_blocks(static_cast<int>(plan.layout.threads));
    down = std::clamp<int64_t>(resident / plan.blocks_across, 1, down);
  }
  const kernels::BodyArguments arguments =
      bind(context.code->binding, body, context.at, context.workspace);
  context.kernel->launch(dim3(plan.blocks_across, down), dim3(plan.across, plan.down), &arguments,
                         context.stream);

  std::vector<kernels::Partials> totals;
  for (size_t index = 0; index < body.sinks.size(); ++index) {
    const Sink& sink = body.sinks[index];
    const auto* parts =
        reinterpret_cast<const float*>(context.workspace.as<char>() + plan.offsets[index]);
    if (sink.kind == Sink::Kind::total) {
      const int64_t count = sink.to.cols == 1 ? down * plan.blocks_across : down;
      totals.push_back({parts, static_cast<int>(count), context.at(sink.to)});
    } else if (sink.kind == Sink::Kind::scatter) {
      const int64_t chunks = ceil_div(body.rows, kernels::kScatterChunkRows);
      kernels::add_carried(parts, reinterpret_cast<const int32_t*>(parts + chunks * body.cols),
                           static_cast<int>(chunks), context.at(sink.to), context.stream);
    }
  }
  kernels::add_partials(totals, context.stream);
}

void launch(const op::CrossEntropy& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::cross_entropy({at(op.logits), at(op.targets), at(op.row_loss), op.vocab, op.cap,
                          op.gradient_scale, at(op.fp8)},
                         context.stream);
}

void launch(const op::OddsLoss& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::odds_loss({at(op.odds), at(op.sums), at(op.target_scores), at(op.targets),
                      at(op.row_loss), at(op.row_scales), op.cap, op.gradient_scale},
                     context.stream);
}

void launch(const op::Sort& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::sort_rows(at(op.index), op.limit, at(op.order), at(op.keys), context.workspace,
                     context.stream);
}

void launch(const op::Slots& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::slots(at(op.keys), at(op.pass), at(op.slots), at(op.rows), op.first, op.stride,
                 context.stream);
}

void launch(const op::MergeSlots& op, const LaunchContext& context) {
  kernels::merge_slots(context.at(op.rows), context.at(op.values), op.segment, context.workspace,
                       context.stream);
}

void launch(const op::Match& op, const LaunchContext& context) {
  kernels::match(context.at(op.ids), context.at(op.out), op.length, op.longest, context.stream);
}

void launch(const op::Scan& op, const LaunchContext& context) {
  kernels::scan(context.at(op.x), context.at(op.out), op.length, op.takes_max, op.backwards,
                context.stream);
}

void launch(const op::QuantizeGroup& op, const LaunchContext& context) {
  std::vector<kernels::Quantize> members;
  members.reserve(op.members.size());
  for (const auto& [x, fp8] : op.members) members.push_back({context.at(x), context.at(fp8)});
  kernels::quantize_group(members, context.stream);
}

void launch(const op::Sum& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  kernels::sum(at(op.x), op.squares, at(op.total), context.workspace, context.stream);
}

void launch(const op::Zero& op, const LaunchContext& context) {
  const Tensor out = context.at(op.out);
  kernels::check(cudaMemsetAsync(out.data, 0, out.bytes(), context.stream), "zero");
}

void launch(const op::Convert& op, const LaunchContext& context) {
  std::vector<kernels::Conversion> members;
  members.reserve(op.members.size());
  for (const auto& [from, to] : op.members) members.push_back({context.at(from), context.at(to)});
  kernels::convert(members, context.at(op.factor).as<float>(), context.stream);
}

void launch(const op::Muon& op, const LaunchContext& context) {
  const Bindings& at = context.at;
  std::vector<kernels::MuonMatrix> matrices;
  matrices.reserve(op.matrices.size());
  for (const auto& [slice, momentum, variance] : op.matrices) {
    matrices.push_back({at(slice.master).as<float>(), at(slice.gradient).as<float>(),
                        at(slice.weights).data, at(momentum).as<float>(),
                        at(variance).as<float>()});
  }
  const Value shape = op.matrices.at(0).slice.master;
  kernels::muon({shape.rows, shape.cols, matrices, at(op.settings).as<UpdateSettings>(), op.rule},
                context.cublas, context.workspace, context.stream);
}

}  // namespace stoker::cuda
