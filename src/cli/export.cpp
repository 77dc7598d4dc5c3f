#include "formats/export.h"

#include <memory>

#include "cli/commands.h"
#include "core/log.h"

namespace stoker::cli {

void add_export(Command root) {
  struct Arguments {
    std::string model, to, out;
    std::optional<std::string> dtype;
    bool no_bos = false;
  };
  const auto arguments = std::make_shared<Arguments>();
  Command command = root.subcommand("export", "Write a model in another format");
  command.option("model", arguments->model, kModelHelp, Need::required);
  command.option("--to", arguments->to, "safetensors, hf, llmc or nanochat", Need::required);
  command.option("--out", arguments->out, "The file or folder to write", Need::required);
  command.option("--dtype", arguments->dtype,
                 "For llmc: fp32 or bf16 (bf16 if the file's name has that in it, else fp32)");
  command.flag("--no-bos", arguments->no_bos,
               "For hf: leave the tokenizer without a BOS before each text, as llama.cpp needs");
  command.on_run([arguments] {
    const auto& [source, to, out, dtype, no_bos] = *arguments;
    note("wrote {}", export_model(load_model(source), to, out, dtype, no_bos));
    return 0;
  });
}

}  // namespace stoker::cli
