#include <fmt/core.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "backend/attention_choice.h"
#include "backend/cpu/host.h"
#include "backend/gpu_tools.h"
#include "cli/commands.h"
#include "cli/doctor_trials.h"
#include "codegen/nvrtc/compiler.h"
#include "core/arithmetic.h"
#include "core/build_id.h"
#include "core/files.h"
#include "core/json.h"
#include "core/log.h"
#include "core/version.h"

namespace stoker::cli {
namespace {

constexpr int kReportFormat = 1;
constexpr const char* kReportFile = "stoker-doctor.json";

struct DoctorOptions {
  std::optional<std::string> gpu;
  bool json = false;
  bool full = false;
  std::optional<std::string> out;
};

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json version_or_null(int32_t cuda_version) {
  return cuda_version == 0 ? Json() : Json(cuda_version_text(cuda_version));
}

// With an index the card is really there, and each kernel is launched on it.
Json examine_card(const GpuCard& card, const std::string& problem, std::optional<int64_t> index) {
  const KernelRequest request = {.heads = {4, 2, 128, 512}, .window = 200};
  Json report = {{"name", card.name},
                 {"architecture", fmt::format("sm_{}", card.architecture)},
                 {"memory_mib", card.memory_bytes / kMiB},
                 {"bf16", card.has_bf16()},
                 {"fp8", card.has_fp8()},
                 {"tried", index.has_value()},
                 {"problem", or_null(problem)},
                 {"attention", nullptr},
                 {"kernels", Json::array()}};
  if (!problem.empty()) return report;
  for (auto [kernel, obstacle, in_build] : attention_candidates(card, this_build(), request)) {
    if (obstacle.empty() && index) obstacle = try_attention_on_gpu(*index, kernel, request);
    if (obstacle.empty() && report["attention"].is_null()) report["attention"] = kernel;
    report["kernels"].push_back(
        {{"name", kernel}, {"works", obstacle.empty()}, {"reason", or_null(obstacle)}});
  }
  return report;
}

Json describe(const VendorLibrary& library) {
  return {{"name", library.name},
          {"purpose", library.purpose},
          {"required", library.required},
          {"version", or_null(library.version)},
          {"path", or_null(library.path)},
          {"problem", or_null(library_obstacle(library, this_build()))}};
}

// Compiles a small kernel for the first of the cards that can train, or else for sm_80.
void examine_compiler(const std::vector<GpuCard>& cards, Json& report) {
  const auto card = std::ranges::find_if(cards, &GpuCard::has_bf16);
  const int32_t architecture = card == cards.end() ? 80 : card->architecture;
  VendorLibrary library = {"NVRTC", "compiling GPU kernels", this_build().cuda_version != 0};
  Json target;
  Json writable;
  try {
    const codegen::CompilerCheck check = codegen::check_compiler(architecture);
    library.version = check.version;
    library.path = check.path;
    target = check.knows_architecture ? fmt::format("sm_{}", architecture) : "compute_80";
    writable = check.can_write_cache;
  } catch (const std::runtime_error& error) {
    library.error = error.what();
  }
  report["libraries"].push_back(describe(library));
  report["libraries"].back()["target"] = target;
  report["kernel_cache"] = {{"folder", codegen::kernel_cache_folder()}, {"writable", writable}};
}

void examine_machine(Json& report) {
  const GpuDriver driver = inspect_gpus();
  report["driver"] = {{"cuda", version_or_null(driver.cuda_version)},
                      {"release", or_null(driver_release())},
                      {"wsl", driver.wsl},
                      {"problem", or_null(driver.cards.empty() ? gpu_obstacle(0, driver) : "")}};
  for (const VendorLibrary& library : inspect_libraries()) {
    report["libraries"].push_back(describe(library));
  }
  examine_compiler(driver.cards, report);
  for (int64_t index = 0; index < std::ssize(driver.cards); ++index) {
    report["gpus"].push_back(examine_card(driver.cards[index], gpu_obstacle(index, driver), index));
  }
}

Json examine(const DoctorOptions& options) {
  const GpuBuild& build = this_build();
  Json report = {{"version", version()},
                 {"build",
                  {{"cuda", version_or_null(build.cuda_version)},
                   {"architectures", build.architectures},
                   {"attention", build.attention_kernels}}},
                 {"driver", nullptr},
                 {"libraries", Json::array()},
                 {"kernel_cache", nullptr},
                 {"gpus", Json::array()}};
  if (options.gpu) {
    const GpuCard card = card_named(*options.gpu);
    report["gpus"].push_back(examine_card(card, card_obstacle(card, build), std::nullopt));
    examine_compiler({card}, report);
  } else {
    examine_machine(report);
  }
  return report;
}

std::string text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

void print_line(const std::string& label, const std::string& content) {
  fmt::print("{:<12}{}\n", label, content);
}

void print_build(const Json& report) {
  const Json& build = report["build"];
  std::string code;
  for (const Json& architecture : build["architectures"]) code += " " + text(architecture);
  print_line("stoker", text(report["version"]) +
                           (build["cuda"].is_null()
                                ? ", built for the CPU only"
                                : ", built with CUDA " + text(build["cuda"]) + " for" + code));
}

void print_library(const Json& library) {
  std::string verdict = text(library["version"]) + " at " + text(library["path"]);
  if (library.contains("target")) verdict += "; compiles for " + text(library["target"]);
  if (!library["problem"].is_null()) {
    verdict = fmt::format("{} for {}: {}", library["required"] ? "NEEDED" : "needed only",
                          text(library["purpose"]), text(library["problem"]));
  }
  print_line(text(library["name"]), verdict);
}

void print_cache(const Json& cache) {
  std::string verdict = text(cache["folder"]);
  if (cache["writable"] == false) {
    verdict += " cannot be written, so each run compiles again. Set STOKER_CACHE to another folder";
  }
  print_line("  cache", verdict);
}

void print_card(const Json& card) {
  print_line("GPU", fmt::format("{}, {}, {} MiB{}", text(card["name"]), text(card["architecture"]),
                                text(card["memory_mib"]), card["fp8"] ? ", FP8" : ""));
  if (!card["problem"].is_null()) print_line("  unusable", text(card["problem"]));
  for (const Json& kernel : card["kernels"]) {
    std::string verdict = card["tried"] ? "works" : "should work (not launched)";
    if (kernel["name"] == card["attention"]) verdict += "; first choice for attention";
    print_line("  " + text(kernel["name"]),
               kernel["works"] ? verdict : "no: " + text(kernel["reason"]));
  }
}

void print_report(const Json& report) {
  print_build(report);
  if (const Json& driver = report["driver"]; !driver.is_null()) {
    print_line("driver", driver["problem"].is_null() ? "runs CUDA up to " + text(driver["cuda"])
                                                     : text(driver["problem"]));
  }
  for (const Json& library : report["libraries"]) print_library(library);
  print_cache(report["kernel_cache"]);
  for (const Json& card : report["gpus"]) print_card(card);
}

std::string json_text(const Json& report) {
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

bool is_full_report(std::string_view contents) {
  const Json report = Json::parse(contents, nullptr, false);
  return report.contains("trials") && report.contains("libraries");
}

// The file is whole after each trial, in case the next one takes the machine down.
void add_trials(Json& report, const std::string& path) {
  utsname system{};
  uname(&system);
  report["format"] = kReportFormat;
  report["build"]["id"] = build_id();
  report["system"] = {{"kernel", system.release}, {"processor", cpu::processor_name()}};
  report["trials"] = Json::array();
  make_folder(parent_folder(path));
  write_file(path, json_text(report));
  run_trials(report["gpus"], [&](const Json& trial) {
    report["trials"].push_back(trial);
    write_file(path, json_text(report));
    note("{}\n  {}", text(trial["command"]), outcome_of(trial));
  });
  note("wrote {}; attach it to your report", path);
}

int doctor(const DoctorOptions& options) {
  if (options.full && options.gpu) {
    fail_input("--full runs on this machine's own cards; leave out --gpu");
  }
  if (options.out && !options.full)
    fail_input("--out names the file that --full writes; add --full");
  const std::string path = options.out.value_or(kReportFile);
  if (path.empty()) fail_input("--out is empty; name a file, or leave it out");
  if (options.full) require_replaceable(path, is_full_report, "a report of doctor", "--out");

  Json report = examine(options);
  if (!options.json) print_report(report);
  std::fflush(stdout);
  if (options.full) add_trials(report, path);
  if (options.json) fmt::print("{}", json_text(report));
  return 0;
}

}  // namespace

void add_doctor(Command root) {
  const auto options = std::make_shared<DoctorOptions>();
  Command command =
      root.subcommand("doctor", "Check the card, driver, libraries and attention kernels");
  command.option("--gpu", options->gpu, "Say what this build would do on a card, such as l40s");
  command.flag("--json", options->json, "Print one JSON object");
  command.flag("--full", options->full,
               "Also check and time every kind of kernel, and write a file to attach to a report");
  command.option("--out", options->out, fmt::format("That file ({})", kReportFile));
  command.on_run([options] { return doctor(*options); });
}

}  // namespace stoker::cli
