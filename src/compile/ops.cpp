#include "compile/ops.h"

namespace stoker {

const char* name_of(const KernelOp& op) {
  return std::visit([](const auto& typed) { return typed.kName; }, op);
}

std::vector<Body*> bodies_of(KernelOp& op) {
  std::vector<Body*> bodies;
  if (auto* rows = std::get_if<op::Rows>(&op)) bodies.push_back(&rows->body);
  if (auto* matmul = std::get_if<op::Matmul>(&op)) bodies.push_back(&matmul->body);
  if (auto* backward = std::get_if<op::AttentionBackward>(&op)) {
    for (Body& ending : backward->endings) bodies.push_back(&ending);
  }
  std::erase_if(bodies, [](const Body* body) { return !*body; });
  return bodies;
}

Operands operands_of(KernelOp& op) {
  Operands all = std::visit([](auto& typed) { return typed.operands(); }, op);
  for (auto* role : {&all.reads, &all.writes, &all.updates}) {
    std::erase_if(*role, [](const Value* value) { return !*value; });
  }
  return all;
}

}  // namespace stoker
