#pragma once

#include "cpu/workbench.h"
#include "model/model_config.h"

// The forward ops in float64, straight from their definitions. An empty table is an absent operand.
namespace stoker::testing {

Table true_norm(const Table& x, const Table& gain, const Table& bias, bool centered,
                double epsilon);
Table true_product(MatmulLayout layout, const Table& a, const Table& b);
Table true_activation(ActivationKind kind, const Table& x);
Table true_rotation(Table qkv, const Table& table, const HeadLayout& heads, bool normalize,
                    double epsilon);
Table true_attention(const Table& qkv, const HeadLayout& heads, int64_t window,
                     const Table& document_starts = {});
Table true_losses(const Table& logits, const std::vector<int32_t>& targets, int64_t vocab,
                  double cap);

// Cosines, then sines, of the angles for a base of 100.
Table rotation_table(const HeadLayout& heads);

}  // namespace stoker::testing
