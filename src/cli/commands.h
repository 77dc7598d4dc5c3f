#pragma once

#include "cli/command.h"

// Each of these adds one command, and is defined in the file of that name.
namespace stoker::cli {

void add_bench_attention(Command bench);
void add_bench_gemm(Command bench);
void add_bench_step(Command bench);
void add_doctor(Command root);
void add_eval(Command root);
void add_export(Command root);
void add_identify(Command root);
void add_plan(Command root);
void add_prepare(Command root);
void add_sample(Command root);
void add_train(Command root);

}  // namespace stoker::cli
