#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/loader.h"
#include "model/model_config.h"
#include "optim/optim_config.h"

// Each field is the config key <section>.<name>; keys.cpp says what each one means.
namespace stoker {

enum class Precision : uint8_t { automatic, fp32, bf16, fp8, fastest };
enum class RecomputeChoice : uint8_t { automatic, none, activations, layers };

enum class KernelChoice : uint8_t { automatic, portable };
enum class FastestChoice : uint8_t { automatic, bf16, fp8 };

struct TrainConfig {
  int64_t steps = 0;
  int64_t tokens = 0;
  double seconds = 0;
  int64_t untimed_steps = 0;
  double warmup = 0;

  int64_t batch_tokens = 0;
  int64_t sequence_length = 0;
  int64_t micro_batch = 0;
  RecomputeChoice recompute = RecomputeChoice::automatic;
  double memory_gib = 0;
  int64_t zero = 1;

  std::string device = "auto";
  Precision precision = Precision::automatic;
  bool fp8_head = true;
  std::string attention = "auto";
  bool fuse = true;
  int64_t seed = 0;
  bool deterministic = false;

  double max_loss = 100;
  double skip_loss_z = 0;
  double skip_gradient_z = 0;
  int64_t spike_window = 128;

  double dollars_per_hour = 0;
  bool tensorboard = false;
  bool wandb = false;
  KernelChoice kernels = KernelChoice::automatic;
  bool check_kernels = true;
  FastestChoice fastest = FastestChoice::automatic;
  int64_t batch_doublings = 0;
  int64_t window_doublings = 0;
  double growth = 0.5;

  bool grows() const { return batch_doublings > 0 || window_doublings > 0; }
  int64_t step_sequences() const { return batch_tokens / sequence_length; }

  // The step on which a budget in steps or tokens ends; 0 when there is neither. A growing batch
  // takes more steps than this to spend a budget in tokens.
  int64_t last_step() const;
  // Of those two budgets, the one that is further spent.
  double share_spent(int64_t steps_done, int64_t tokens_done) const;
};

struct DataConfig {
  RowOrder order = RowOrder::shuffled;
};

struct EvalConfig {
  int64_t every_steps = 0;
  bool at_start = false;
  int64_t tokens = 0;
  int64_t core_every_steps = 2000;
  int64_t core_questions = 500;
};

struct CheckpointConfig {
  int64_t every_steps = 0;
  double every_seconds = 120;
  int64_t keep = 2;
  bool before_warmdown = false;
};

// A run's settings, with every default worked out. Settings::resolve makes one.
struct Config {
  std::string preset;
  ModelConfig model;
  OptimConfig optim;
  TrainConfig train;
  DataConfig data;
  EvalConfig eval;
  CheckpointConfig checkpoint;
};

// Throws InputError, naming the keys and the fix, when the settings contradict each other.
void validate(const Config& config);

// Every key with its help text. Reading it back gives the same config.
std::string to_toml(const Config& config);

// The [model] section alone, without comments.
std::string to_toml(const ModelConfig& model);

// A key with two values, each as TOML spells it.
struct Change {
  std::string key, before, now;
  bool free_on_resume = false;

  std::string text() const { return key + ": was " + before + ", is now " + now; }
};

std::vector<Change> changes(const Config& before, const Config& now);

// The keys that a run begun with `before` cannot go on with, each as "key: was A, is now B".
std::vector<std::string> resume_conflicts(const Config& before, const Config& now);

}  // namespace stoker
