#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json_view.h"

// What a run reports.
namespace stoker {

// A named number.
struct Figure {
  std::string name;
  double value = 0;
  int decimals = 0;  // when printed; 0 marks a count
};

// A list that leaves out what is not known.
class Figures {
 public:
  Figures& add(std::string_view name, std::optional<double> value, int decimals);
  Figures& count(std::string_view name, int64_t value);
  Figures& add_all(const Figures& others);

  auto begin() const { return figures_.begin(); }
  auto end() const { return figures_.end(); }
  std::optional<double> find(std::string_view name) const;

  JsonObject json() const;

  // "name: value" lines, in plain decimals.
  std::string lines() const;

 private:
  std::vector<Figure> figures_;
};

struct StepRecord {
  int64_t step = 0;  // from 1
  double loss = 0;
  double grad_norm = 0;  // before clipping
  double lr = 0;
  double step_ms = 0;
  int64_t tokens = 0;  // so far
  double seconds = 0;  // of training so far
  double tokens_per_second = 0;
  std::optional<double> mfu_percent;
  std::optional<double> loss_z, grad_norm_z;
  bool skipped = false;
};

// One source of a mixture.
struct SourceScore {
  std::string name;
  double loss = 0;
  std::optional<double> bits_per_byte;
};

struct Evaluation {
  double loss = 0;  // nats a token
  std::optional<double> bits_per_byte;
  int64_t tokens = 0;
  int64_t bytes = 0;
  std::optional<double> hellaswag;  // the share of right answers
  std::vector<SourceScore> sources;
  Figures core;  // empty unless it was due
};

struct ChoiceScores {
  int64_t questions = 0;
  int64_t correct = 0;
  double right_ending_loss = 0;  // nats a token, averaged over the questions

  double accuracy() const { return static_cast<double>(correct) / static_cast<double>(questions); }
};

struct EvaluationRecord {
  int64_t step = 0;    // steps done
  int64_t tokens = 0;  // trained on
  double seconds = 0;
  Evaluation result;
};

// A line of metrics.jsonl.
Figures figures_of(const StepRecord& record);
Figures figures_of(const EvaluationRecord& record);

// val_loss_NAME and val_bpb_NAME.
Figures figures_of(const std::vector<SourceScore>& sources);

// 1234567 as "1.23 M".
std::string with_prefix(double value);

// In GiB, or in MiB when that is under one.
std::string bytes_text(int64_t bytes);

}  // namespace stoker
