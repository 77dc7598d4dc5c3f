#include <cstdio>
#include <memory>

#include "cli/commands.h"
#include "core/checksum.h"
#include "formats/json_view.h"
#include "model/model_hash.h"
#include "train/setup.h"

namespace stoker::cli {
namespace {

struct IdentifyArguments {
  std::vector<std::string> settings;
  std::string data;
};

int identify(const IdentifyArguments& arguments) {
  const RunInputs inputs =
      open_inputs(Settings::from_arguments(arguments.settings), arguments.data, "");
  JsonObject object;
  object.add("data_hash", inputs.data.hash);
  if (inputs.data.tokenizer) {
    object.add("tokenizer_hash", to_hex(checksum(inputs.data.tokenizer->json())));
  }
  object.add("model_hash", model_hash(inputs.config.model));
  std::puts(object.add("config", to_toml(inputs.config)).line().c_str());
  return 0;
}

}  // namespace

void add_identify(Command root) {
  const auto arguments = std::make_shared<IdentifyArguments>();
  Command command = root.subcommand(
      "identify", "Print the hashes of the data and the model that a run would use");
  command.option("settings", arguments->settings, kSettingsHelp);
  command.option("--data", arguments->data, "A data folder, or text to prepare first",
                 Need::required);
  command.on_run([arguments] { return identify(*arguments); });
}

}  // namespace stoker::cli
