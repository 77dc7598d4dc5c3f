#include "infer/first_head.h"

#include "core/error.h"

namespace stoker {

ir::Id first_head(const ir::Graph& model) {
  const std::vector<bool> live = model.live();
  for (ir::Id id = 0; id < model.size(); ++id) {
    if (!live[id] || model[id].op != ir::Op::head_loss) continue;
    if (model[model[id].in[1]].op == ir::Op::parameter) return id;
    break;
  }
  fail_input(
      "sampling needs a model whose first head_loss has a parameter for its weight, and so does "
      "CORE");
}

}  // namespace stoker
