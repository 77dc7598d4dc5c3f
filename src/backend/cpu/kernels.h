#pragma once

#include "backend/cpu/context.h"

// One function for each op of compile/ops.h.
namespace stoker::cpu {

void run(Context& cpu, const op::Rows& op);
void run(Context& cpu, const op::Matmul& op);
void run(Context& cpu, const op::Attention& op);
void run(Context& cpu, const op::AttentionBackward& op);
void run(Context& cpu, const op::CrossEntropy& op);
void run(Context& cpu, const op::OddsLoss& op);
void run(Context& cpu, const op::Sort& op);
void run(Context& cpu, const op::Slots& op);
void run(Context& cpu, const op::MergeSlots& op);
void run(Context& cpu, const op::Match& op);
void run(Context& cpu, const op::Scan& op);
void run(Context& cpu, const op::QuantizeGroup& op);
void run(Context& cpu, const op::Sum& op);
void run(Context& cpu, const op::Zero& op);
void run(Context& cpu, const op::Convert& op);
void run(Context& cpu, const op::Muon& op);

}  // namespace stoker::cpu
