#include "report/records.h"

#include <fmt/core.h>

#include <cmath>

#include "core/arithmetic.h"

namespace stoker {

Figures& Figures::add(std::string_view name, std::optional<double> value, int decimals) {
  if (value && std::isfinite(*value)) figures_.push_back({std::string(name), *value, decimals});
  return *this;
}

Figures& Figures::count(std::string_view name, int64_t value) {
  return add(name, static_cast<double>(value), 0);
}

Figures& Figures::add_all(const Figures& others) {
  figures_.insert(figures_.end(), others.begin(), others.end());
  return *this;
}

std::optional<double> Figures::find(std::string_view name) const {
  for (const Figure& figure : figures_) {
    if (figure.name == name) return figure.value;
  }
  return std::nullopt;
}

JsonObject Figures::json() const {
  JsonObject object;
  for (const Figure& figure : figures_) {
    if (figure.decimals == 0) {
      object.add(figure.name, std::llround(figure.value));
    } else {
      object.add(figure.name, figure.value);
    }
  }
  return object;
}

std::string Figures::lines() const {
  std::string text;
  for (const Figure& figure : figures_) {
    text += fmt::format("{:<18} {:.{}f}\n", fmt::format("{}:", figure.name), figure.value,
                        figure.decimals);
  }
  return text;
}

Figures figures_of(const StepRecord& record) {
  return Figures()
      .count("step", record.step)
      .add("loss", record.loss, 6)
      .add("grad_norm", record.grad_norm, 6)
      .add("lr", record.lr, 9)
      .add("step_ms", record.step_ms, 2)
      .count("tokens", record.tokens)
      .add("seconds", record.seconds, 3)
      .add("tokens_per_second", record.tokens_per_second, 1)
      .add("mfu_percent", record.mfu_percent, 2)
      .add("skipped", record.skipped ? std::optional(1.0) : std::nullopt, 0);
}

Figures figures_of(const EvaluationRecord& record) {
  return Figures()
      .count("step", record.step)
      .add("val_loss", record.result.loss, 6)
      .add("val_bpb", record.result.bits_per_byte, 6)
      .add("hellaswag", record.result.hellaswag, 6)
      .add_all(record.result.core)
      .add_all(figures_of(record.result.sources))
      .count("tokens", record.tokens)
      .add("seconds", record.seconds, 3);
}

Figures figures_of(const std::vector<SourceScore>& sources) {
  Figures figures;
  for (const auto& [name, loss, bits_per_byte] : sources) {
    figures.add("val_loss_" + name, loss, 6).add("val_bpb_" + name, bits_per_byte, 6);
  }
  return figures;
}

std::string with_prefix(double value) {
  if (value >= 1e9) return fmt::format("{:.2f} B", value / 1e9);
  if (value >= 1e6) return fmt::format("{:.2f} M", value / 1e6);
  return value >= 1e3 ? fmt::format("{:.1f} k", value / 1e3) : fmt::format("{:.0f}", value);
}

std::string bytes_text(int64_t bytes) {
  const auto exact = static_cast<double>(bytes);
  return bytes >= kGiB ? fmt::format("{:.2f} GiB", exact / kGiB)
                       : fmt::format("{:.1f} MiB", exact / kMiB);
}

}  // namespace stoker
