#include "compile/call/relocation.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "compile/cost.h"
#include "compile/lifetimes.h"
#include "core/arithmetic.h"
#include "model/parameters.h"

namespace stoker {
namespace {

using Members = std::vector<op::Convert::Member>;

// Gradients are cleared and finished in batches of about this size, which stay in the cache.
constexpr int64_t kBatchBytes = 32 * kMiB;

void append(std::vector<Node>& nodes, const Members& members, Phase phase, const char* label,
            Value factor = {}) {
  for (size_t first = 0; first < members.size(); first += op::Convert::kMostMembers) {
    const auto some = std::span(members).subspan(
        first, std::min(op::Convert::kMostMembers, members.size() - first));
    nodes.push_back({op::Convert{{some.begin(), some.end()}, factor}, phase, -1, label});
  }
}

int64_t first_byte(Value value) { return value.offset * size_of(value.dtype); }

bool casts_to_fp8(Node node) {
  return std::ranges::any_of(operands_of(node.op).updates,
                             [](const Value* value) { return value->is_in(Region::fp8_scales); });
}

// The host waits for the backward pass's last FP8 cast, and only then goes on to the caller's next
// work. Weight gradients cast nothing, so the last of them are put after it, to keep the card busy
// meanwhile. Their operands then live longer, which may add a share of what is saved.
void delay_weight_gradients(Graph& graph, size_t split) {
  constexpr double kEnoughFlops = 3e12;  // about 3 ms
  constexpr double kMostShareOfSaved = 0.4;
  const std::vector<std::optional<Lifetime>> lives = lifetimes(graph);
  double spare_bytes = 0, flops = 0;
  for (int32_t buffer = kRegionCount; buffer < graph.buffer_count(); ++buffer) {
    const std::optional<Lifetime>& life = lives[buffer];
    if (!life || life->first >= split || life->last < split) continue;
    spare_bytes += kMostShareOfSaved * static_cast<double>(graph.whole_temporary(buffer).bytes());
  }
  std::vector<Node>& nodes = graph.nodes;
  size_t end = nodes.size();
  while (end > split && !casts_to_fp8(nodes[end - 1])) --end;
  for (size_t index = end; index-- > split && flops < kEnoughFlops;) {
    const auto* matmul = std::get_if<op::Matmul>(&nodes[index].op);
    if (matmul == nullptr || !matmul->out.is_in(Region::gradients)) continue;
    spare_bytes -= static_cast<double>(matmul->a.bytes());
    if (spare_bytes < 0) break;
    flops += cost_of(*matmul).flops;
    const auto moved = nodes.begin() + static_cast<ptrdiff_t>(index);
    std::rotate(moved, moved + 1, nodes.begin() + static_cast<ptrdiff_t>(end--));
  }
}

// Gives the step that is `step` times one number in memory.
int32_t append_product(Body& body, int32_t step, Value factor) {
  const auto loaded = static_cast<int32_t>(body.steps.size());
  body.steps.push_back(
      {.op = ir::Op::input, .map = {body.cols, body.cols}, .integer = std::ssize(body.sources)});
  body.sources.push_back({factor});
  body.steps.push_back(
      {ir::Op::mul, {step, loaded}, body.steps[step].map, body.steps[step].by_row});
  return loaded + 1;
}

class Relocator {
 public:
  Relocator(Graph schedule, const CallLayout& layout, CallPlan& plan)
      : graph_(std::move(schedule)), layout_(layout), plan_(plan) {
    for (const auto& [value, kind, number] : layout.bound) {
      if (kind == Owned::gradient) {
        add_gradient(value, {static_cast<int64_t>(number)});
      } else {
        const Value home =
            kind == Owned::saved ? temporary_like(value) : owned(kind, number, value);
        add_stretch(value).home = home;
      }
    }
    for (const WeightBlock& block : layout.blocks) add_block(block);
  }

  void run(const Target& target) {
    const size_t split = forward_end();
    delay_weight_gradients(graph_, split);
    for (size_t node = 0; node < graph_.nodes.size(); ++node) {
      for (Value* value : operands_of(graph_.nodes[node].op).all()) {
        *value = moved(*value, node, node >= split);
      }
    }
    const std::vector<Node> backward = backward_nodes(split, target);
    std::vector<Node> forward;
    append(forward, staged_, Phase::forward, "weights");
    forward.insert(forward.end(), graph_.nodes.begin(),
                   graph_.nodes.begin() + static_cast<ptrdiff_t>(split));

    plan_.forward.graph = plan_.backward.graph = graph_;
    plan_.forward.graph.nodes = forward;
    plan_.backward.graph.nodes = backward;
    place_memory(target);
  }

 private:
  // Part of a region that the schedule was made for.
  struct Stretch {
    Value planned;
    Value home;
    std::vector<int64_t> inputs;  // that it stands for, one below another

    // Only for gradients. What the forward pass adds to has a home of its own, which is saved.
    bool is_gradient = false;
    Value early;
    std::optional<Lifetime> late;
    bool is_finished = false;  // by the kernel that computes it
  };

  Stretch& add_stretch(Value planned, const std::vector<int64_t>& inputs = {}) {
    return stretches_[{planned.buffer, first_byte(planned)}] = {.planned = planned,
                                                                .inputs = inputs};
  }

  void add_gradient(Value planned, const std::vector<int64_t>& inputs) {
    add_stretch(planned, inputs).is_gradient = true;
  }

  void add_block(const WeightBlock& block) {
    const auto in = [&](Region region, DType dtype, int64_t offset) {
      return in_region(region, dtype, offset, block.whole.rows, block.whole.cols);
    };
    const DType compute_type = graph_.compute_type();
    for (const auto& [region, dtype] :
         {std::pair{Region::master, DType::f32}, {Region::weights, compute_type}}) {
      if (region == Region::weights && dtype == DType::f32) continue;
      Stretch& stretch = add_stretch(in(region, dtype, block.whole.offset), block.inputs);
      // A matmul finds its bias's bf16 copy by the offset, so single rows stay in the regions.
      if (block.whole.rows == 1) stage(stretch, in(region, dtype, row_elements_));
    }
    if (block.whole.rows == 1) row_elements_ += round_up(block.whole.cols, Parameters::kAlignment);
    add_gradient(in(Region::gradients, DType::f32, block.whole.offset), block.inputs);
  }

  Value temporary_like(Value value) {
    return graph_.temporary(value.rows, value.cols, value.dtype);
  }

  Value owned(Owned kind, size_t number, Value like) {
    Value& value = owned_[{kind, number}];
    if (!value) {
      value = temporary_like(like);
      plan_.places.push_back({value.buffer, kind, number});
    }
    return value;
  }

  Value input(int64_t number) const { return owned_.at({Owned::input, number}); }
  Value gradient(int64_t number) { return owned(Owned::gradient, number, input(number)); }

  bool is_one_input(const Stretch& stretch) const {
    const Value first = input(stretch.inputs.front());
    return first.size() == stretch.planned.size() && first.dtype == stretch.planned.dtype;
  }

  void stage(Stretch& weights, Value home) {
    weights.home = home;
    int64_t row = 0;
    for (const int64_t number : weights.inputs) {
      staged_.push_back({input(number), home.row_range(row, input(number).rows)});
      row += input(number).rows;
    }
    if (row < home.rows) staged_.push_back({{}, home.row_range(row, home.rows - row)});
  }

  Stretch* stretch_of(Value value) {
    const auto after = stretches_.upper_bound({value.buffer, first_byte(value)});
    if (after == stretches_.begin() || std::prev(after)->first.first != value.buffer)
      return nullptr;
    return &std::prev(after)->second;
  }

  Value home_of_gradient(Stretch& stretch, size_t node, bool is_backward) {
    if (!is_backward) {
      if (stretch.early) return stretch.early;
      stretch.early = temporary_like(stretch.planned);
      if (stretch.planned.is_in(Region::gradients)) staged_.push_back({{}, stretch.early});
      return stretch.early;
    }
    if (!stretch.home) {
      stretch.home = is_one_input(stretch) ? gradient(stretch.inputs.front())
                                           : temporary_like(stretch.planned);
    }
    stretch.late = Lifetime{stretch.late ? stretch.late->first : node, node};
    return stretch.home;
  }

  Value moved(Value value, size_t node = 0, bool is_backward = false) {
    Stretch* stretch = stretch_of(value);
    if (stretch == nullptr) return value;
    if (!stretch->is_gradient && !stretch->home) {
      if (is_one_input(*stretch)) {
        stretch->home = input(stretch->inputs.front());
      } else {
        stage(*stretch, temporary_like(stretch->planned));
      }
    }
    const Value home =
        stretch->is_gradient ? home_of_gradient(*stretch, node, is_backward) : stretch->home;
    value.buffer = home.buffer;
    value.offset += home.offset - stretch->planned.offset;
    return value;
  }

  // The forward pass ends with the last kernel that writes a result.
  size_t forward_end() {
    std::set<const Stretch*> results;
    for (const auto& [value, kind, number] : layout_.bound) {
      if (kind == Owned::output || kind == Owned::saved) results.insert(stretch_of(value));
    }
    const auto is_result = [&](const Value* value) { return results.contains(stretch_of(*value)); };
    size_t end = graph_.nodes.size();
    while (end > 0 &&
           std::ranges::none_of(operands_of(graph_.nodes[end - 1].op).writes, is_result)) {
      --end;
    }
    return end;
  }

  // A large table's gradient is mostly zeros. If one scatter makes it, that writes the caller's
  // tensor itself, which spares clearing and converting a sum in f32.
  void scatter_in_place(Stretch& stretch, Value factor, const Target& target) {
    if (!stretch.late) return;
    const auto [first, last] = *stretch.late;
    const Value table = input(stretch.inputs.front());
    if (stretch.early || first != last || table.rows != stretch.home.rows ||
        table.cols != stretch.home.cols)
      return;
    KernelOp kernel = graph_.nodes[first].op;
    const auto is_sum = [&](const Value* value) { return value->buffer == stretch.home.buffer; };
    if (std::ranges::count_if(operands_of(kernel).all(), is_sum) != 1) return;
    for (Body* body : bodies_of(kernel)) {
      const auto sink = std::ranges::find(body->sinks, stretch.home, &Sink::to);
      if (sink == body->sinks.end() || sink->kind != Sink::Kind::scatter) continue;
      if (factor) sink->step = append_product(*body, sink->step, factor);
      sink->to = gradient(stretch.inputs.front());
      sink->overwrites = true;
      if (!target.can_fuse(kernel)) return;
      stretch.home = sink->to;
      stretch.is_finished = true;
      graph_.nodes[first].op = kernel;
    }
  }

  void finish(const Stretch& stretch, Members& members) {
    if (stretch.is_finished) return;
    const Value sum = stretch.late ? stretch.home : stretch.early;
    int64_t row = 0;
    for (const int64_t number : stretch.inputs) {
      const int64_t rows = input(number).rows;
      if (std::ranges::binary_search(plan_.with_gradients, static_cast<size_t>(number))) {
        const op::Convert::Member member{sum ? sum.row_range(row, rows) : sum, gradient(number)};
        if (member.from != member.to || layout_.factor) members.push_back(member);
      }
      row += rows;
    }
  }

  std::vector<Node> backward_nodes(size_t split, const Target& target) {
    const Value factor = layout_.factor ? temporary_like(layout_.factor) : Value{};
    // By the node that they come before.
    std::map<size_t, Members> starts, ends;
    std::vector<const Stretch*> late;
    for (auto& [key, stretch] : stretches_) {
      scatter_in_place(stretch, factor, target);
      if (stretch.late) late.push_back(&stretch);
      if (stretch.is_gradient && !stretch.late) finish(stretch, ends[split]);
    }
    const auto life = [](const Stretch* one) { return one->late.value_or(Lifetime{}); };
    std::ranges::stable_sort(late, {}, [&](const Stretch* one) { return life(one).first; });
    for (size_t first = 0, end = 0; first < late.size(); first = end) {
      size_t last_node = 0;
      for (int64_t bytes = 0; end < late.size() && bytes < kBatchBytes; ++end) {
        bytes += late[end]->planned.bytes();
        last_node = std::max(last_node, life(late[end]).last);
      }
      for (const Stretch* one : std::span(late).subspan(first, end - first)) {
        if (one->early || one->planned.is_in(Region::gradients)) {
          starts[life(late[first]).first].push_back({one->early, one->home});
        }
        finish(*one, ends[last_node + 1]);
      }
    }

    std::vector<Node> nodes;
    if (factor) {
      append(nodes, {{moved(layout_.cotangent), factor}}, Phase::backward, "cotangent",
             moved(layout_.factor));
    }
    for (size_t node = split; node <= graph_.nodes.size(); ++node) {
      append(nodes, ends[node], Phase::backward, "gradients", factor);
      append(nodes, starts[node], Phase::backward, "clear_gradients");
      if (node < graph_.nodes.size()) nodes.push_back(graph_.nodes[node]);
    }
    return nodes;
  }

  // What both passes touch is saved. The rest lies in each pass's own arena.
  void place_memory(const Target& target) {
    const auto in_forward = lifetimes(plan_.forward.graph);
    const auto in_backward = lifetimes(plan_.backward.graph);
    std::vector<bool> is_outside(graph_.buffer_count());
    for (const CallPlan::Place& place : plan_.places) {
      is_outside[place.buffer] = true;
      if (place.kind == Owned::input && in_backward[place.buffer]) {
        plan_.read_in_backward.push_back(place.number);
      }
    }
    plan_.master_bytes = row_elements_ * size_of(DType::f32);
    plan_.saved_bytes = plan_.master_bytes + row_elements_ * size_of(DType::bf16);
    for (int32_t buffer = kRegionCount; buffer < graph_.buffer_count(); ++buffer) {
      if (is_outside[buffer] || !in_forward[buffer] || !in_backward[buffer]) continue;
      is_outside[buffer] = true;
      plan_.places.push_back({buffer, Owned::saved, 0, plan_.saved_bytes});
      plan_.saved_bytes += round_up(graph_.whole_temporary(buffer).bytes(), kPlaceAlignment);
    }
    for (CallPlan::Pass* pass : {&plan_.forward, &plan_.backward}) {
      pass->memory = plan_memory(pass->graph, target, is_outside);
    }
  }

  Graph graph_;
  const CallLayout& layout_;
  CallPlan& plan_;
  std::map<std::pair<int32_t, int64_t>, Stretch> stretches_;  // by region and first byte
  std::map<std::pair<Owned, size_t>, Value> owned_;
  int64_t row_elements_ = 0;
  Members staged_;  // before the forward pass
};

}  // namespace

void relocate(Graph schedule, const CallLayout& layout, const Target& target, CallPlan& plan) {
  Relocator(std::move(schedule), layout, plan).run(target);
}

}  // namespace stoker
