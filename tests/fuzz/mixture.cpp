#include "core/text.h"
#include "data/mixture_plan.h"
#include "fuzz_target.h"

void stoker::fuzz(std::string_view input) {
  const MixturePlan plan = parse_mixture_file(decode_text(input), "input");
  require(RowDealer(plan.stages, 7).deal(1000).source < plan.names.size());
}
