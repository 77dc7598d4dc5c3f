#pragma once

#include <string>
#include <vector>

#include "data/prepare/inputs.h"

namespace stoker {

// Expands folders and shell patterns, in bytewise order. Within folders it leaves out hidden names,
// empty files, and what stoker itself wrote. A `save_to_disk` folder that has splits stands for
// `split`: "train" or "validation".
std::vector<Input> list_inputs(const std::vector<std::string>& paths,
                               const std::string& split = "train");

// The validation splits of the `save_to_disk` folders among `paths`.
std::vector<std::string> own_validation_splits(const std::vector<std::string>& paths);

// The files of token ids, if there is nothing else but their read-me and the script that made them.
std::vector<Input> token_files_alone(const std::vector<Input>& inputs);

// Drops the training files that are validation files too, under any name, unless all are.
void drop_validation_files(std::vector<Input>& inputs, const std::vector<Input>& val_inputs);

// The first few names, for the log.
std::string describe(const std::vector<Input>& inputs);

}  // namespace stoker
