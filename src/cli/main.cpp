#include <exception>

#include "cli/commands.h"
#include "cli/python_handover.h"
#include "cli/sagemaker_job.h"
#include "core/error.h"
#include "core/files.h"
#include "core/log.h"
#include "llmc/run.h"

namespace stoker::cli {
namespace {

void add_commands(Command root) {
  add_prepare(root);
  add_train(root);
  add_plan(root);
  add_identify(root);
  add_eval(root);
  add_sample(root);
  add_export(root);
  Command bench = root.subcommand("bench", "Time a part of training");
  add_bench_step(bench);
  add_bench_attention(bench);
  add_bench_gemm(bench);
  add_doctor(root);
  root.subcommand("llmc", "Train with the flags, files and log lines of llm.c's train_gpt2cu");
  add_python_commands(root);
}

int run_command(const std::vector<std::string>& arguments) {
  if (!arguments.empty() && is_python_command(arguments[0])) hand_over_to_python(arguments);
  if (!arguments.empty() && arguments[0] == "llmc") {
    return llmc::run({arguments.begin() + 1, arguments.end()});
  }
  return parse_and_run(arguments, add_commands);
}

}  // namespace
}  // namespace stoker::cli

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (stoker::file_name(argv[0]) == "train_gpt2cu") return stoker::llmc::run(arguments);
    if (stoker::cli::is_sagemaker_job(arguments)) {
      return stoker::cli::run_sagemaker_job(stoker::cli::run_command);
    }
    return stoker::cli::run_command(arguments);
  } catch (const stoker::InputError& error) {
    stoker::note("error: {}", error.what());
    return 2;
  } catch (const std::exception& error) {
    stoker::note("error: {}", error.what());
    return 1;
  }
}
