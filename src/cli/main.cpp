#include <csignal>
#include <exception>

#include "cli/commands.h"
#include "cli/python_handover.h"
#include "cli/sagemaker_job.h"
#include "core/error.h"
#include "core/files.h"
#include "core/log.h"
#include "core/process.h"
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

int run_program(const std::string& name, const std::vector<std::string>& arguments) {
  if (name == "train_gpt2cu") return llmc::run(arguments);
  return is_sagemaker_job(arguments) ? run_sagemaker_job(run_command) : run_command(arguments);
}

}  // namespace
}  // namespace stoker::cli

int main(int argc, char** argv) {
  stoker::fill_standard_streams();
  std::signal(SIGXFSZ, SIG_IGN);  // the write then fails, and says which file it was
  try {
    const int status =
        stoker::cli::run_program(stoker::file_name(argv[0]), {argv + 1, argv + argc});
    stoker::require_output_written();
    return status;
  } catch (const stoker::InputError& error) {
    stoker::note("error: {}", error.what());
    return 2;
  } catch (const std::exception& error) {
    stoker::note("error: {}", error.what());
    return 1;
  }
}
