#include "report/scaling.h"

#include <fmt/core.h>

#include <algorithm>

#include "report/records.h"

namespace stoker {
namespace {

// The estimate's assumptions. None of them has been measured across GPUs.
constexpr double kShareOfPeak = 0.45;
constexpr double kBackwardShare = 2.0 / 3;
constexpr double kNvlinkGbPerSecond = 200;
constexpr double kPcieGbPerSecond = 15;

struct Estimate {
  double link_gb_per_second = 0;
  double speedup = 0;
};

double link_gb_per_second(const GpuCard& card) {
  const auto named = [&](const char* part) { return card.name.find(part) != std::string::npos; };
  const bool has_nvlink = named("A100") || named("H100") || named("H200") || named("B200");
  return has_nvlink && !named("PCIe") ? kNvlinkGbPerSecond : kPcieGbPerSecond;
}

// In a ring, each rank sends all but its own part of a sum, and as much again to spread the result:
// of the gradients, or under ZeRO-1 of the weights.
int64_t dense_bytes_sent(const RunPlan& plan) {
  const int64_t bytes = plan.weights.parameters.dense_size() * size_of(DType::f32);
  return 2 * (bytes - bytes / plan.request.ranks);
}

// The tables' slots go round once, after the last pass.
int64_t bytes_sent(const RunPlan& plan) {
  int64_t bytes = 0;
  for (const SparseGradient& one : plan.sparse) bytes += one.rows.bytes() + one.values.bytes();
  return dense_bytes_sent(plan) + bytes - bytes / plan.request.ranks;
}

std::optional<Estimate> estimate(const RunPlan& plan, const std::optional<GpuCard>& card) {
  if (!card || card->bf16_tflops <= 0) return std::nullopt;
  const PlanRequest& request = plan.request;
  const double weighted_flops =
      static_cast<double>(plan.flops.hardware) - static_cast<double>(plan.flops.hardware_fp8) / 2;
  const double pass = weighted_flops * static_cast<double>(request.micro_batch * request.length) /
                      (kShareOfPeak * card->bf16_tflops * 1e12);

  const double link = link_gb_per_second(*card);
  const double exchange = static_cast<double>(bytes_sent(plan)) / (link * 1e9);
  const double dense = static_cast<double>(dense_bytes_sent(plan)) / (link * 1e9);
  const double summing = plan.exchange.is_sharded() ? dense / 2 : dense;
  const double early_share = 1 - static_cast<double>(plan.exchange.buckets.back().size()) /
                                     static_cast<double>(plan.weights.parameters.dense_size());
  const double hidden = std::min(summing * early_share, pass * kBackwardShare);

  const double alone = pass * static_cast<double>(plan.first_pass_of(request.ranks));
  const double together = pass * static_cast<double>(plan.first_pass_of(1)) + exchange - hidden;
  return Estimate{link, alone / together};
}

}  // namespace

std::string ranks_overview(const RunPlan& plan, const std::optional<GpuCard>& card) {
  const int32_t ranks = plan.request.ranks;
  if (ranks == 1) return {};
  std::string text = fmt::format(
      "\nranks    {} {} ZeRO-1; passes and memory above are rank {}'s. Each sends {} a step; "
      "gradients go in {} buckets",
      ranks, plan.exchange.is_sharded() ? "with" : "without", plan.request.rank,
      bytes_text(bytes_sent(plan)), plan.exchange.buckets.size());
  if (const auto guess = estimate(plan, card)) {
    text += fmt::format(
        "\nscaling  an estimate, not a measurement: {:.1f} times one GPU's speed, given {:.0f}% of "
        "peak and links of {} GB/s",
        guess->speedup, 100 * kShareOfPeak, guess->link_gb_per_second);
  }
  return text;
}

void add_rank_facts(const RunPlan& plan, const std::optional<GpuCard>& card, JsonObject& object) {
  if (plan.request.ranks == 1) return;
  object.add("ranks", plan.request.ranks)
      .add("zero", plan.exchange.is_sharded() ? 1 : 0)
      .add("gradient_buckets", plan.exchange.buckets.size())
      .add("bytes_sent_per_step", bytes_sent(plan));
  if (const auto guess = estimate(plan, card)) {
    object.add("estimated_speedup", guess->speedup)
        .add("assumed_link_gb_per_second", guess->link_gb_per_second);
  }
}

}  // namespace stoker
