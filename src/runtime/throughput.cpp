#include "runtime/throughput.h"

#include <algorithm>

#include "core/log.h"

namespace stoker {
namespace {

// What an H100 sustains, as shares of its data sheet's peaks. Other cards get the same shares.
constexpr double kSustainedBf16 = 687 / 989.4;
constexpr double kSustainedFp8 = 1296 / 1978.9;
constexpr double kSustainedMemory = 3000.0 / 3350;

}  // namespace

Peaks peaks_of(const GpuCard& card) {
  return {card.bf16_tflops, card.fp8_tflops > 0 ? card.fp8_tflops : 2 * card.bf16_tflops,
          card.memory_gb_per_second};
}

Peaks peaks_of(Device& device) {
  std::optional<GpuCard> card = device.card();
  if (!card) return {};
  if (card->bf16_tflops > 0) return peaks_of(*card);
  card->bf16_tflops = device.measure_tflops();
  note("the peak of the {} is not known, so MFU is against a measured matmul: {:.1f} TFLOP/s",
       card->name, card->bf16_tflops);
  Peaks peaks = peaks_of(*card);
  peaks.measured = true;
  return peaks;
}

std::optional<Utilization> utilization(const FlopCounts& flops, const Peaks& peaks,
                                       double tokens_per_second) {
  if (peaks.bf16_tflops <= 0) return std::nullopt;
  const auto percent = [&](int64_t all, int64_t fp8) {
    const double picoseconds = static_cast<double>(all - fp8) / peaks.bf16_tflops +
                               (fp8 > 0 ? static_cast<double>(fp8) / peaks.fp8_tflops : 0);
    return 100 * picoseconds * 1e-12 * tokens_per_second;
  };
  return Utilization{percent(flops.model, flops.model_fp8), percent(flops.dense, flops.model_fp8),
                     percent(flops.hardware, flops.hardware_fp8)};
}

std::optional<double> floor_ms(const Cost& cost, const Peaks& peaks) {
  if (peaks.bf16_tflops <= 0) return std::nullopt;
  const double peak = cost.fp8 ? peaks.fp8_tflops : peaks.bf16_tflops;
  const double sustained = peaks.measured ? 1 : cost.fp8 ? kSustainedFp8 : kSustainedBf16;
  const double arithmetic = cost.flops / (peak * sustained * 1e9);
  if (peaks.memory_gb_per_second <= 0) return arithmetic;
  return std::max(arithmetic, cost.bytes / (peaks.memory_gb_per_second * kSustainedMemory * 1e6));
}

}  // namespace stoker
