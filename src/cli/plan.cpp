#include <algorithm>
#include <cstdio>
#include <memory>
#include <utility>

#include "cli/commands.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/log.h"
#include "ranks/placement.h"
#include "report/plan_report.h"
#include "report/scaling.h"
#include "train/setup.h"

namespace stoker::cli {
namespace {

// What the driver and a CUDA context take of an idle card.
constexpr int64_t kContextBytes = 1024 * kMiB;

struct PlanArguments {
  std::vector<std::string> settings;
  std::string gpu, data, init;
  int64_t gpus = 1;
  bool json = false;
  bool config = false;
  bool given = false;
  bool ir = false;
  bool source = false;
};

void print_plan(const PlanArguments& arguments, const Config& config, const RunPlan& plan,
                const Target& target, const std::string& device) {
  const GpuCard* known = find_card(device);
  const auto card = known != nullptr ? std::optional(*known) : std::nullopt;
  if (fp8_use(config, card) == Fp8Use::if_faster) {
    note("this plan is in bf16. A run times a pass in FP8 too, and takes that if it is faster");
  }
  if (arguments.ir) std::fputs(to_string(plan.ir).c_str(), stdout);
  if (arguments.source) {
    if (target.compute_type() == DType::f32)
      fail_input("--source shows a GPU's kernels, and the CPU has none; add --gpu h100");
    std::fputs(plan_sources(plan, target).c_str(), stdout);
  }
  if (arguments.ir || arguments.source) return;
  if (!arguments.json) {
    std::printf("%s%s\n\n%s", plan_overview(plan, target, device).c_str(),
                ranks_overview(plan, card).c_str(), plan_schedule(plan, target).c_str());
    return;
  }
  JsonObject object;
  object.add("preset", config.preset).add("device", device);
  if (config.train.last_step() > 0) object.add("steps", config.train.last_step());
  add_plan_facts(plan, target, object);
  add_rank_facts(plan, card, object);
  object.add("memory_allowed_bytes", plan.request.memory_bytes)
      .add("fits", plan.peak_bytes() <= plan.request.memory_bytes);
  std::puts(object.add("schedule", schedule_json(plan, target)).line().c_str());
}

// When nothing fits, it shows the smallest plan before it passes the refusal on.
void plan_and_print(const PlanArguments& arguments, const Config& config, PlanRequest request,
                    const Target& target, const std::string& device) {
  try {
    print_plan(arguments, config, plan_run(request, target), target, device);
  } catch (const InputError&) {
    const int64_t allowed = std::exchange(request.memory_bytes, 0);
    request.micro_batch = std::max<int64_t>(request.micro_batch, 1);
    request.recompute = request.recompute.value_or(Recompute::layers);
    RunPlan smallest = plan_run(request, target);
    smallest.request.memory_bytes = allowed;
    print_plan(arguments, config, smallest, target, device);
    std::fflush(stdout);
    throw;
  }
}

int plan(const PlanArguments& arguments) {
  const int32_t ranks = checked_gpu_count(arguments.gpus);
  const Settings settings = Settings::from_arguments(arguments.settings);
  if (arguments.given) {
    std::fputs(settings.toml().c_str(), stdout);
    return 0;
  }
  StartOptions options{.ranks = ranks};
  if (!arguments.gpu.empty()) options.card = card_named(arguments.gpu);
  const RunInputs inputs = open_inputs(settings, arguments.data, arguments.init, "", options);
  const Config& config = inputs.config;
  if (arguments.config) {
    std::fputs(to_toml(config).c_str(), stdout);
  } else if (arguments.gpu.empty()) {
    const std::unique_ptr<Device> device = open_device(config.train.device);
    PlanRequest request = plan_request(config, Purpose::training, device->card(),
                                       device->free_bytes() / (device->card() ? 1 : ranks), ranks);
    request.conversations = inputs.data.has_conversations();
    plan_and_print(arguments, config, request, device->select_kernels(request.kernels()),
                   device->name());
  } else {
    const GpuCard card = card_named(arguments.gpu);
    PlanRequest request =
        plan_request(config, Purpose::training, card, card.memory_bytes - kContextBytes, ranks);
    request.conversations = inputs.data.has_conversations();
    plan_and_print(arguments, config, request, *target_for(card, request.kernels()), card.name);
  }
  return 0;
}

}  // namespace

void add_plan(Command root) {
  const auto arguments = std::make_shared<PlanArguments>();
  Command command =
      root.subcommand("plan", "Show a run's size, memory and kernels without running");
  command.option("settings", arguments->settings, kSettingsHelp);
  command.option("--gpu", arguments->gpu, "Plan for this card, such as h100; needs no GPU");
  command.option("--gpus", arguments->gpus, "Plan for this many GPUs, and estimate the speed-up");
  command.option("--data", arguments->data, "Take the vocabulary from this data's tokenizer");
  command.option("--init", arguments->init, "Take the shape from this model");
  command.flag("--json", arguments->json, "Print one JSON object");
  command.flag("--config", arguments->config, "Print every key with its value and meaning instead");
  command.flag("--given", arguments->given,
               "Print only the settings given, as strict TOML, instead");
  command.flag("--ir", arguments->ir, "Print the IR of the forward and backward passes instead");
  command.flag("--source", arguments->source, "Print the generated kernels' CUDA source instead");
  command.on_run([arguments] { return plan(*arguments); });
}

}  // namespace stoker::cli
