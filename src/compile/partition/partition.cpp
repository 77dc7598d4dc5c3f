#include <algorithm>
#include <utility>

#include "compile/partition/fusion.h"
#include "core/error.h"
#include "ir/heads.h"

namespace stoker {
namespace {

using ir::Id;
using namespace partitioning;

// Makes the transposed FP8 copy from the plain one.
Body transposition(const Fp8Values& fp8) {
  return {.rows = fp8.plain.rows,
          .cols = fp8.plain.cols,
          .sources = {{fp8.plain, fp8.scale}},
          .steps = {{.op = ir::Op::input, .map = {fp8.plain.cols}, .by_row = true}},
          .sinks = {{.kind = Sink::Kind::cast, .fp8 = {{}, fp8.transposed, fp8.scale}}},
          .labels = {"transpose"}};
}

class Partitioner {
 public:
  Partitioner(const ir::Graph& graph, const Frame& frame, const Target& target, Graph& schedule)
      : graph_(graph),
        frame_(frame),
        target_(target),
        schedule_(schedule),
        progress_(graph),
        placement_(graph, progress_.users, frame, target, schedule) {
    for (Id id = 0; id < graph.size(); ++id) {
      const ir::Op op = graph[id].op;
      if (!progress_.is_wanted(id)) continue;
      if (op == ir::Op::accumulate || op == ir::Op::output || op == ir::Op::total) {
        sinks_.emplace(progress_.epoch[id], id);
      }
    }
  }

  // Heavy ops keep their order. The work between them is done when one of them needs it.
  void run() {
    cast_weights();
    for (Id id = 0; id < graph_.size(); ++id) {
      if (progress_.epoch[id] != id || id <= now_ || !progress_.is_wanted(id)) continue;
      now_ = id - 1;
      for (const Id operand : graph_[id].in) store(operand);
      finish_sinks();
      schedule_heavy(id);
      now_ = std::max(now_, id);
    }
    now_ = graph_.size();
    finish_sinks();
  }

 private:
  void finish_sinks() {
    while (!sinks_.empty() && sinks_.begin()->first <= now_) {
      store(sinks_.extract(sinks_.begin()).mapped());
    }
  }

  void cast_weights() {
    op::QuantizeGroup group;
    const auto flush = [&] {
      if (!group.members.empty()) schedule_.append(std::exchange(group, {}), {.label = "weights"});
    };
    for (Id id = 0; id < graph_.size(); ++id) {
      const ir::Node& node = graph_[id];
      if (node.op != ir::Op::quantize || graph_[node.in[0]].op != ir::Op::parameter ||
          !progress_.is_wanted(id)) {
        continue;
      }
      group.members.push_back({placement_.as_weight(node.in[0]), placement_.fp8(id)});
      progress_.mark_stored(id);
      if (group.members.size() == op::QuantizeGroup::kMostMembers) flush();
    }
    flush();
  }

  // Schedules kernels until the node is in memory, or nothing needs it any more.
  void store(Id id) {
    const ir::Node& node = graph_[id];
    if (node.op == ir::Op::slice || node.op == ir::Op::concat ||
        placement_.is_done_by_operand(id)) {
      for (const Id operand : node.in) store(operand);
      return progress_.mark_stored(id);
    }
    const bool has_own_shape = !ir::is_reduction(node.op) && !ir::is_sink(node.op);
    while (progress_.is_wanted(id)) {
      if (ir::is_heavy(node.op) || node.op == ir::Op::result) {
        fail_run("the compiler lost {} in {}", name_of(node.op), node.origin.label);
      }
      Fusion fusion(progress_, placement_, graph_[has_own_shape ? id : node.in[0]].shape, now_);
      if (const auto obstacle = fusion.include(id)) {
        store(obstacle->blocker);
        continue;
      }
      fusion.grow(-1);
      const auto choice =
          fusion.choose([&](const Body& body) { return body && target_.can_fuse(op::Rows{body}); });
      if (!choice) {
        store(part_to_store_first(id));
        continue;
      }
      schedule_.append(op::Rows{prepared(*choice, node.origin)},
                       {node.origin.phase, node.origin.layer});
    }
  }

  // For a node whose body is more than one kernel can hold.
  Id part_to_store_first(Id id) const {
    for (const Id operand : graph_[id].in) {
      if (!progress_.stored[operand] && !ir::is_leaf(graph_[operand].op)) return operand;
    }
    fail_input("no kernel on this device runs the model's {} of {} in {}; try train.device=cpu",
               name_of(graph_[id].op), to_string(graph_[graph_[id].in.at(0)].shape),
               graph_[id].origin.label);
  }

  // Schedules what the body's sinks need beforehand, and counts its results as stored.
  Body prepared(const Fusion::Choice& choice, const ir::Origin& origin) {
    Body body = choice.body;
    body.length = frame_.length;
    const ir::Origin unnamed{origin.phase, origin.layer};
    for (size_t index = 0; index < body.sinks.size(); ++index) {
      Sink& sink = body.sinks[index];
      const bool scatters = sink.kind == Sink::Kind::scatter;
      if ((scatters || sink.kind == Sink::Kind::total) && sink.to.is_temporary()) {
        schedule_.append(op::Zero{sink.to}, unnamed);
      }
      if (!scatters) continue;
      const Id rows = graph_[choice.results[index]].in[1];
      op::Sort& sort = sorts_[rows];
      if (!sort.order) {
        const ir::Node& node = graph_[rows];
        sort = {placement_.of(rows), schedule_.temporary(body.rows, 1, DType::i32),
                schedule_.temporary(body.rows, 1, DType::i32),
                node.op == ir::Op::index ? node.a : node.b};
        schedule_.append(sort, unnamed);
      }
      sink.order = sort.order;
      sink.keys = sort.keys;
    }
    for (const Id id : choice.results) progress_.mark_stored(id);
    return body;
  }

  // A heavy op's further result, if anything reads it.
  std::optional<Id> result_of(Id heavy, int64_t number) const {
    for (const Id user : progress_.users[heavy]) {
      if (graph_[user].op == ir::Op::result && graph_[user].a == number) return user;
    }
    return {};
  }

  void schedule_heavy(Id id) {
    const ir::Node& node = graph_[id];
    const auto in = [&](size_t operand) { return placement_.of(node.in[operand]); };
    const auto cap = static_cast<float>(node.number);
    const std::optional<Id> first = result_of(id, 1), second = result_of(id, 2);
    switch (node.op) {
      case ir::Op::matmul:
        return schedule_matmul(id);
      case ir::Op::attention_backward:
        return schedule_attention_backward(id);
      case ir::Op::attention: {
        op::Attention attention = attention_of(node, node.in.size());
        attention.out = placement_.of(id);
        attention.log_sum_exp =
            first ? placement_.of(*first)
                  : schedule_.temporary(frame_.tokens / frame_.length * attention.heads.heads,
                                        frame_.length, DType::f32);
        cast_in_attention(id, attention);
        schedule_.append(attention, node.origin);
        break;
      }
      case ir::Op::cross_entropy: {
        const Fp8Values fp8 = cast_in_loss(first);
        schedule_.append(op::CrossEntropy{in(0),
                                          in(1),
                                          placement_.of(id),
                                          node.a,
                                          cap,
                                          first ? frame_.loss_scale : 0,
                                          {fp8.plain, {}, fp8.scale}},
                         node.origin);
        if (fp8.transposed) schedule_.append(op::Rows{transposition(fp8)}, node.origin);
        break;
      }
      case ir::Op::odds_loss:
        schedule_.append(op::OddsLoss{in(0), in(1), in(2), in(3), placement_.of(id),
                                      second ? placement_.of(*second)
                                             : schedule_.temporary(frame_.tokens, 1, DType::f32,
                                                                   TokenAxis::rows),
                                      cap, frame_.loss_scale},
                         node.origin);
        break;
      case ir::Op::scan_sum:
      case ir::Op::scan_max:
        schedule_.append(op::Scan{in(0), placement_.of(id), frame_.length,
                                  node.op == ir::Op::scan_max, node.a != 0},
                         node.origin);
        break;
      case ir::Op::scan_match:
        schedule_.append(op::Match{in(0), placement_.of(id), frame_.length, node.a}, node.origin);
        break;
      default:  // a barrier
        break;
    }
    for (const std::optional<Id> result : {first, second}) {
      if (result) progress_.mark_stored(*result);
    }
    progress_.mark_stored(id);
  }

  // The loss kernel writes its gradient in FP8 itself, though only the plain copy.
  Fp8Values cast_in_loss(std::optional<Id> gradient) {
    if (!gradient || !frame_.fuse || progress_.users[*gradient].size() != 1) return {};
    const Id cast = progress_.users[*gradient].front();
    if (!placement_.is_fp8(cast) || !placement_.fp8(cast).plain) return {};
    progress_.mark_stored(cast);
    return placement_.fp8(cast);
  }

  void cast_in_attention(Id id, op::Attention& attention) {
    const std::vector<Id>& users = progress_.users[id];
    const auto cast = std::ranges::find_if(users, [&](Id user) {
      return graph_[user].op == ir::Op::quantize && progress_.is_wanted(user);
    });
    if (!frame_.fuse || cast == users.end()) return;
    const Fp8Values fp8 = placement_.fp8(*cast);
    if (fp8.transposed || fp8.plain.dtype != DType::e4m3) return;
    attention.fp8 = fp8;
    if (target_.can_fuse(attention)) return progress_.mark_stored(*cast);
    attention.fp8 = {};
  }

  op::Attention attention_of(const ir::Node& node, size_t operands) {
    return {placement_.of(node.in[0]),
            placement_.of(node.in[1]),
            placement_.of(node.in[2]),
            head_layout(graph_, node, frame_.length),
            node.b,
            operands > 3 ? placement_.of(node.in[3]) : Value{}};
  }

  // The body that a heavy op's products go through, after storing whatever that needs first.
  // Nothing if they are best stored as they are.
  std::optional<Fusion::Choice> fuse(Id heavy, const std::vector<Id>& products,
                                     const std::function<bool(const Body&)>& accepts) {
    while (frame_.fuse) {
      Fusion fusion(progress_, placement_, graph_[products.front()].shape,
                    std::max(heavy, progress_.epoch[products.back()]), products);
      if (const std::optional<Id> blocker = fusion.grow(heavy)) {
        store(*blocker);
        continue;
      }
      if (products.size() > 1 && !fusion.joins_products()) break;
      const auto is_plain = [&](const Body& body) {
        return body.steps.size() == products.size() && body.sinks.size() == products.size() &&
               std::ranges::all_of(body.sinks,
                                   [](const Sink& one) { return one.kind == Sink::Kind::store; });
      };
      auto choice =
          fusion.choose([&](const Body& body) { return is_plain(body) || accepts(body); });
      return choice && !is_plain(choice->body) ? choice : std::nullopt;
    }
    return {};
  }

  op::Matmul matmul_of(Id id) {
    const ir::Node& node = graph_[id];
    const auto wanted = static_cast<MatmulLayout>(node.a);
    op::Matmul op{.layout = wanted, .has_tiny_terms = node.has_tiny_terms};
    if (node.in_fp8) {
      op.layout = placement_.fp8_layout(node);
      const Fp8Values a = placement_.fp8(node.in[0]), b = placement_.fp8(node.in[1]);
      op.a = transposes_a(wanted) == op.transposes_a() ? a.plain : a.transposed;
      op.b = transposes_b(wanted) == op.transposes_b() ? b.plain : b.transposed;
      op.a_scale = a.scale;
      op.b_scale = b.scale;
    } else {
      op.a = placement_.as_weight(node.in[0]);
      op.b = placement_.as_weight(node.in[1]);
    }
    if (wanted == MatmulLayout::nt) op.b = op.b.row_range(node.b, node.shape.cols);
    return op;
  }

  // The next heavy op, if it differs only in the rows of the weight.
  std::optional<Id> twin_of(Id id) const {
    const ir::Node& node = graph_[id];
    for (Id next = id + 1; next < graph_.size(); ++next) {
      if (progress_.epoch[next] != next || !progress_.is_wanted(next)) continue;
      const ir::Node& other = graph_[next];
      const bool is_twin = other.op == node.op && other.in == node.in && other.a == node.a &&
                           other.shape == node.shape;
      return is_twin ? std::optional(next) : std::nullopt;
    }
    return {};
  }

  void schedule_matmul(Id id) {
    const ir::Node& node = graph_[id];
    op::Matmul op = matmul_of(id);
    const auto accepts = [&](const Body& body) {
      op::Matmul trial = op;
      trial.body = body;
      return target_.can_fuse(trial);
    };
    std::optional<Fusion::Choice> choice;
    if (const std::optional<Id> twin = twin_of(id)) {
      op.second_b = matmul_of(*twin).b;
      choice = fuse(id, {id, *twin}, accepts);
      if (!choice) op.second_b = {};
      if (choice) now_ = *twin;
    }
    if (!choice && node.shape.rows == ir::kTokens) choice = fuse(id, {id}, accepts);

    if (choice) {
      op.body = prepared(*choice, node.origin);
    } else {
      op.out = placement_.of(id);
      op.accumulate = op.out.is_in(Region::gradients);
      progress_.mark_stored(id);
    }
    schedule_.append(op, node.origin);
  }

  void schedule_attention_backward(Id id) {
    const ir::Node& node = graph_[id];
    const size_t forward_operands = graph_[node.in[3]].is_int ? 4 : 3;
    const auto in = [&](size_t operand) {
      return placement_.of(node.in[forward_operands + operand]);
    };
    op::AttentionBackward op{attention_of(node, forward_operands), in(2)};
    op.forward.out = in(0);
    op.forward.log_sum_exp = in(1);
    if (node.in.size() > forward_operands + 3) op.out_dots = in(3);

    // None of the three is in memory until all are scheduled.
    std::array<std::optional<Id>, 3> results;
    std::array<std::optional<Fusion::Choice>, 3> choices;
    for (size_t part = 0; part < 3; ++part) {
      results[part] = result_of(id, static_cast<int64_t>(part + 1));
      if (!results[part]) continue;
      choices[part] = fuse(id, {*results[part]}, [&](const Body& body) {
        op::AttentionBackward trial = op;
        trial.endings[part] = body;
        return target_.can_fuse(trial);
      });
    }
    for (size_t part = 0; part < 3; ++part) {
      if (choices[part]) {
        op.endings[part] = prepared(*choices[part], node.origin);
      } else if (results[part]) {
        op.gradients[part] = placement_.of(*results[part]);
        progress_.mark_stored(*results[part]);
      } else {
        op.gradients[part] = schedule_.temporary(frame_.tokens, graph_[node.in[part]].shape.cols,
                                                 schedule_.compute_type());
      }
    }
    schedule_.append(op, {node.origin.phase, node.origin.layer});
    progress_.mark_stored(id);
  }

  const ir::Graph& graph_;
  const Frame& frame_;
  const Target& target_;
  Graph& schedule_;
  Progress progress_;
  Placement placement_;
  Id now_ = -1;                   // heavy ops up to this one are scheduled
  std::multimap<Id, Id> sinks_;   // by epoch
  std::map<Id, op::Sort> sorts_;  // by index
};

}  // namespace

void partition(const ir::Graph& graph, const Frame& frame, const Target& target, Graph& schedule) {
  Partitioner(graph, frame, target, schedule).run();
}

}  // namespace stoker
