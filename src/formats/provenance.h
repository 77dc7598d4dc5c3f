#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/run_files.h"
#include "formats/safetensors.h"

namespace stoker {

// How the weights in a run's model or checkpoint came about. Exports leave it out.
struct Provenance {
  std::string data_hash;
  std::string init;       // --init or --from as it was typed; empty for random weights
  std::string init_hash;  // of those weights
  int64_t step = 0;
  std::string model_hash;     // empty in the files of builds that did not record it
  int64_t branch_step = 0;    // that of the checkpoint in --from; 0 without the flag
  std::string grouping_hash;  // empty unless the program had its own optimizer code

  Metadata metadata() const;

  static std::optional<Provenance> from(const Metadata& metadata);

  // Nothing for a file that is missing, has a damaged header or was not written by a run.
  static std::optional<Provenance> of_file(const std::string& path);
};

}  // namespace stoker
