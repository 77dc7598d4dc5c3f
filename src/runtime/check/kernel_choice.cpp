#include "runtime/check/kernel_choice.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <set>
#include <sstream>

#include "backend/cpu/blas.h"
#include "codegen/nvrtc/kernel_cache.h"
#include "compile/cost.h"
#include "core/build_id.h"
#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "runtime/check/rehearsal.h"

namespace stoker {
namespace {

// FP8 learns a little less from each token, so a smaller gain is none.
constexpr double kLeastFp8Speedup = 1.05;

enum class Fallback : uint8_t {
  bf16,
  portable_attention,
  cudnn_attention,
  portable,
  unfused,
  none
};

constexpr std::array kFallbackSettings = {"train.precision=bf16", "train.attention=portable",
                                          "train.attention=cudnn", "train.kernels=portable",
                                          "train.fuse=false"};

PlanRequest after(Fallback fallback, PlanRequest request) {
  if (fallback == Fallback::bf16) request.fp8 = false;
  if (fallback == Fallback::portable_attention) request.attention = "portable";
  if (fallback == Fallback::cudnn_attention) request.attention = "cudnn";
  if (fallback == Fallback::portable) request.portable = true;
  if (fallback == Fallback::unfused) request.fuse = false;
  return request;
}

bool can_select(Device& device, const PlanRequest& request) try {
  const QuietLog quiet;
  device.select_kernels(request.kernels());
  return true;
} catch (const InputError&) {
  return false;
}

using Taken = std::set<Fallback>;

// The cheapest change that takes the faulty kernel out of the run.
Fallback fallback_from(const KernelVerdict& verdict, Device& device, const PlanRequest& request,
                       const Taken& taken) {
  // A failure to compile or launch has no node, but its message has the kernel's name.
  const std::string_view words =
      std::string_view(verdict.fault).substr(0, verdict.fault.find('\n'));
  bool has_fp8 =
      words.find("fp8") != std::string::npos || words.find("quantize") != std::string::npos;
  bool attends = false, is_hoppers = device.card().value().architecture == 90;
  if (verdict.node) {
    KernelOp op = verdict.node->op;
    has_fp8 = std::ranges::any_of(operands_of(op).all(), is_fp8, &Value::dtype);
    attends = std::holds_alternative<op::Attention>(op) ||
              std::holds_alternative<op::AttentionBackward>(op);
    is_hoppers = verdict.kernel.find("hopper") != std::string::npos;
  }
  if (request.fp8 && has_fp8) return Fallback::bf16;
  if (attends) {
    const Fallback other =
        verdict.kernel == "portable" ? Fallback::cudnn_attention : Fallback::portable_attention;
    if (!taken.contains(other) && can_select(device, after(other, request))) return other;
  }
  if (is_hoppers && !request.portable) return Fallback::portable;
  if (request.fuse) return Fallback::unfused;
  return request.fp8 ? Fallback::bf16 : Fallback::none;
}

// What one rank's check found, as it travels to the others.
struct Alarm {
  bool is_raised = false;
  Fallback fallback = Fallback::none;
  std::array<char, 600> text{};
};

Alarm alarm_for(const KernelVerdict& verdict, Device& device, const PlanRequest& request,
                const Taken& taken) {
  std::string text = verdict.fault.substr(0, verdict.fault.find('\n'));
  if (verdict.node) {
    text = fmt::format("'{}' ({}) is wrong: {}", describe(*verdict.node), verdict.kernel, text);
  }
  try {
    device.synchronize();
  } catch (const RunError&) {
    fail_run(
        "kernel check: {}, after which the GPU needs a new process. Run again with "
        "train.precision=bf16 train.kernels=portable, and report this with the file that `stoker "
        "doctor --full` writes",
        text);
  }
  if (request.ranks > 1) text = fmt::format("on rank {}, {}", request.rank, text);
  Alarm alarm{true, fallback_from(verdict, device, request, taken)};
  text.copy(alarm.text.data(), alarm.text.size() - 1);
  return alarm;
}

// What was found out about these kernels on this card, kept beside the compiled kernels.
class Memo {
 public:
  Memo(std::string_view question, const Device& device,
       const std::vector<const ChosenKernels*>& choices) {
    const std::string card = device.fingerprint(), build = build_id();
    if (card.empty() || build.empty()) return;
    Checksum sum;
    sum.add(fmt::format("{} {} {}", question, card, build));
    for (const ChosenKernels* choice : choices) {
      const RunPlan& plan = choice->plan;
      sum.add_number(plan.request.deterministic ? 1 : 0);
      for (const Schedule* schedule : {&plan.pass, &plan.evaluate, &plan.update}) {
        for (const Node& node : schedule->graph.nodes) sum.add(signature_of(node, *choice->target));
      }
    }
    key_ = sum.value();
  }

  std::optional<std::string> answer() const {
    const auto entry = key_ ? cache_.load(*key_) : std::nullopt;
    return entry ? std::optional(entry->report) : std::nullopt;
  }

  void keep(const std::string& answer) const {
    if (key_ && cache_.store(*key_, {.report = answer})) cache_.prune();
  }

 private:
  codegen::KernelCache cache_{codegen::kernel_cache_folder()};
  std::optional<uint64_t> key_;
};

// Shards differ a little in size, so one rank may fit a pass that another does not.
RunPlan plan_for_all_ranks(PlanRequest request, const Target& target, Ranks& ranks) {
  RunPlan own = plan_run(request, target);
  if (ranks.count() == 1) return own;
  request.micro_batch = ranks.least(own.request.micro_batch);
  request.recompute = static_cast<Recompute>(
      ranks.most(static_cast<int64_t>(own.request.recompute.value_or(Recompute::none))));
  return plan_run(request, target);
}

// A GPU run needs no OpenBLAS otherwise.
bool has_reference() try {
  cpu::load_blas();
  return true;
} catch (const RunError& error) {
  note("warning: the kernels are not checked. {}", error.what());
  return false;
}

Alarm check_once(Device& device, ChosenKernels& chosen, const Taken& taken) {
  KernelFindings& findings = chosen.findings;
  const Memo memo("check", device, {&chosen});
  if (memo.answer()) {
    findings.check = "remembered";
    return {};
  }
  if (!has_reference()) return {};
  const auto start = std::chrono::steady_clock::now();
  const std::vector<KernelVerdict> verdicts = check_kernels(device, chosen.plan);
  findings.seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (!verdicts.empty() && !verdicts.back().fault.empty()) {
    return alarm_for(verdicts.back(), device, chosen.plan.request, taken);
  }
  findings.check = "passed";
  findings.kernels = std::ssize(verdicts);
  for (const KernelVerdict& verdict : verdicts) {
    findings.worst_share = std::max(findings.worst_share, verdict.share);
  }
  memo.keep("passed");
  return {};
}

ChosenKernels first_that_passes(Device& device, PlanRequest request, bool check, Ranks& ranks) {
  ChosenKernels chosen;
  Taken taken;
  while (true) {
    chosen.target = &device.select_kernels(request.kernels());
    chosen.plan = plan_for_all_ranks(request, *chosen.target, ranks);
    const std::vector<Alarm> alarms =
        ranks.gather(std::vector{check ? check_once(device, chosen, taken) : Alarm{}});
    const auto alarm = std::ranges::find_if(alarms, &Alarm::is_raised);
    if (alarm == alarms.end()) return chosen;
    if (alarm->fallback == Fallback::none) {
      fail_run(
          "kernel check: {}, and no other kernel is left. Try another card or driver, or "
          "train.device=cpu, and report this with the file that `stoker doctor --full` writes. "
          "train.check_kernels=false trains regardless",
          alarm->text.data());
    }
    chosen.findings.fallbacks.push_back(
        fmt::format("{}; going on with {}", alarm->text.data(),
                    kFallbackSettings.at(static_cast<size_t>(alarm->fallback))));
    note("warning: kernel check: {}", chosen.findings.fallbacks.back());
    taken.insert(alarm->fallback);
    request = after(alarm->fallback, request);
  }
}

// The slowest rank sets a step's pace, so its gain counts.
double fp8_speedup(Device& device, const ChosenKernels& bf16, const ChosenKernels& fp8,
                   Ranks& ranks) {
  const Memo memo("timing", device, {&bf16, &fp8});
  std::array<double, 2> own{};
  std::istringstream kept(memo.answer().value_or(""));
  if (!(kept >> own[0] >> own[1])) {
    note("timing a pass in bf16 and in FP8, for train.precision=fastest");
    own = {time_a_sequence_ms(device, bf16.plan), INFINITY};
    try {
      own[1] = time_a_sequence_ms(device, fp8.plan);
      memo.keep(fmt::format("{} {}", own[0], own[1]));
    } catch (const RunError& error) {  // cuBLASLt may offer nothing for the full size
      note("warning: a pass in FP8 failed: {}", error.what());
    }
  }
  const auto slowest = [&](double ms) { return std::ranges::max(ranks.gather(std::vector{ms})); };
  const double bf16_ms = slowest(own[0]);
  return bf16_ms / slowest(own[1]);
}

bool fits(const PlanRequest& request, const Target& target) try {
  plan_run(request, target);
  return true;
} catch (const InputError&) {
  return false;
}

ChosenKernels faster_precision(Device& device, PlanRequest request, bool check, Ranks& ranks) {
  request.fp8 = false;
  ChosenKernels bf16 = first_that_passes(device, request, check, ranks);
  const PlanRequest& sound = bf16.plan.request;
  request.fp8 = true;
  request.attention = sound.attention;
  request.portable = sound.portable;
  request.fuse = sound.fuse;
  if (ranks.any(!fits(request, *bf16.target))) return bf16;

  ChosenKernels fp8 = first_that_passes(device, request, check, ranks);
  KernelFindings findings = fp8.findings;
  findings.seconds += bf16.findings.seconds;
  findings.fallbacks.insert(findings.fallbacks.begin(), bf16.findings.fallbacks.begin(),
                            bf16.findings.fallbacks.end());
  bool takes_fp8 = false;
  if (fp8.plan.request.fp8) {
    const double speedup = fp8_speedup(device, bf16, fp8, ranks);
    takes_fp8 = speedup >= kLeastFp8Speedup;
    findings.fp8_speedup = speedup;
    note("train.precision=fastest takes {}: a pass in FP8 is {:.2f} times as fast as in bf16",
         takes_fp8 ? "FP8" : "bf16", speedup);
  }
  ChosenKernels& faster = takes_fp8 ? fp8 : bf16;
  faster.findings = findings;
  return std::move(faster);
}

}  // namespace

ChosenKernels choose_kernels(Device& device, PlanRequest request, const ChoiceOptions& options,
                             Ranks& ranks) {
  ChosenKernels chosen = options.time_fp8
                             ? faster_precision(device, std::move(request), options.check, ranks)
                             : first_that_passes(device, std::move(request), options.check, ranks);
  chosen.target = &device.select_kernels(chosen.plan.request.kernels());
  return chosen;
}

}  // namespace stoker
