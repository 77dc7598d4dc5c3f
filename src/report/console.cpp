#include "report/console.h"

#include <cmath>

#include "core/log.h"

namespace stoker {
namespace {

std::string duration_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  return whole >= 60 ? fmt::format("{}m{:02}s", whole / 60, whole % 60) : fmt::format("{}s", whole);
}

}  // namespace

void Console::on_step(Trainer& trainer, const StepRecord& record) {
  const double share = trainer.progress();
  std::string line = fmt::format("step {}  loss {:.4f}  {} tok/s", record.step, record.loss,
                                 with_prefix(record.tokens_per_second));
  if (record.mfu_percent) line += fmt::format("  MFU {:.1f}%", *record.mfu_percent);
  if (share > 0 && share < 1 && record.seconds > 0) {
    line += fmt::format("  {} left", duration_text(record.seconds * (1 - share) / share));
  }
  line += fmt::format("  lr {:.2e}  norm {:.3f}", record.lr, record.grad_norm);

  if (record.skipped) {
    note("step {}: update skipped, as z-scores are {:+.1f} (loss) and {:+.1f} (gradient norm)",
         record.step, record.loss_z.value_or(0), record.grad_norm_z.value_or(0));
  }
  if (!shown_any_ || share >= 1) {
    log_line(line);
  } else {
    progress_.update(share, line);
  }
  shown_any_ = true;
}

void Console::on_evaluation(Trainer& /*trainer*/, const EvaluationRecord& record) {
  const auto& bits = record.result.bits_per_byte;
  note("step {}  validation loss {:.4f}{}", record.step, record.result.loss,
       bits ? fmt::format("  {:.4f} bits per byte", *bits) : "");
  for (const SourceScore& source : record.result.sources) {
    note("step {}  validation loss {:.4f} on {}", record.step, source.loss, source.name);
  }
  if (record.result.hellaswag)
    note("step {}  HellaSwag {:.4f}", record.step, *record.result.hellaswag);
  if (const auto core = record.result.core.find("core"))
    note("step {}  CORE {:.4f}", record.step, *core);
}

}  // namespace stoker
