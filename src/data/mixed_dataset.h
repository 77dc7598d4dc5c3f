#pragma once

#include "data/dataset.h"
#include "data/mixture_plan.h"

namespace stoker {

// Opens every source, and joins them. The other arguments are those of Dataset::open. Sources that
// are text take the tokenizer of the data folders among the others, or share one trained on them
// all.
Dataset open_mixture(const MixturePlan& plan, std::optional<Tokenizer> text_tokenizer,
                     std::optional<int64_t> text_vocab);

}  // namespace stoker
