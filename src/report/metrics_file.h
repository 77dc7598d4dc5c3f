#pragma once

#include <string>
#include <string_view>

#include "core/files.h"
#include "report/records.h"

namespace stoker {

// The lines of an earlier metrics.jsonl that stay true for a run that goes on after `steps_done`
// steps. An evaluation after that very step goes too, as the run repeats it.
std::string metrics_up_to(std::string_view text, int64_t steps_done);

// Tells a run's metrics.jsonl from another program's.
bool is_metrics_file(std::string_view text);

// metrics.jsonl, open for appending. Each line reaches the file at once.
class MetricsFile {
 public:
  MetricsFile(std::string path, int64_t steps_done);

  void append(const Figures& figures);

  // Puts the lines so far on disk. Any thread may call it.
  void sync() const;

 private:
  std::string path_;
  Descriptor file_;
};

}  // namespace stoker
