#pragma once

#include "engine/runs.h"

namespace stoker::testing {

// The frontier model with every part on. The few ids make long matches common.
inline PlanRequest small_frontier(const Arguments& changes = {}) {
  Arguments settings = {"model.layers=3",
                        "model.width=64",
                        "model.head_size=32",
                        "model.hidden=80",
                        "model.vocab=5",
                        "model.context=40",
                        "model.window=7",
                        "model.window_pattern=SL",
                        "model.ngram_rows=53",
                        "model.input_ngrams=24",
                        "model.value_ngrams=320",
                        "model.match=5",
                        "model.near_match=2",
                        "model.match_pointer=true",
                        "model.key_shift=true",
                        "model.head_norm=true",
                        "model.head_gate=true",
                        "model.mlp_output_norm=true",
                        "model.activation_shift=0.5"};
  settings.insert(settings.end(), changes.begin(), changes.end());
  return request_for("frontier", settings, 4);
}

}  // namespace stoker::testing
