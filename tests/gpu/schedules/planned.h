#pragma once

#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "config/settings.h"
#include "runtime/run_plan.h"

// The presets, planned for a card that need not be there.
namespace stoker::testing {

using Arguments = std::vector<std::string>;

struct Preset {
  std::string model, precision;
  int64_t micro_batch;
  Arguments shape;

  std::string name() const { return model + "_" + precision; }
  Config config(const Arguments& changes = {}) const;
};

inline void PrintTo(const Preset& preset, std::ostream* out) { *out << preset.name(); }

inline const Arguments kDepth12 = {"model.layers=12", "model.width=768"};

// The steps of docs/performance.md, and the other presets for GPUs.
inline const std::vector<Preset> kPresets = {{"autoresearch", "bf16", 128},
                                             {"autoresearch", "fp8", 128},
                                             {"gpt2", "bf16", 64},
                                             {"gpt2", "fp8", 64},
                                             {"llama", "bf16", 16},
                                             {"llama", "fp8", 16},
                                             {"nanochat", "fp8", 64, kDepth12},
                                             {"frontier", "fp8", 64}};

// With no limit on memory.
struct Planned {
  Planned(const Config& config, const std::string& card_name);

  std::vector<Node> nodes() const;  // of every schedule
  // Each distinct generated source, with the first op that has it.
  std::map<std::string, Node> sources() const;

  GpuCard card;
  std::unique_ptr<Target> target;
  RunPlan plan;
};

}  // namespace stoker::testing
