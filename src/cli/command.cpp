#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <iostream>
#include <sstream>
#include <type_traits>

#include "config/keys.h"
#include "core/error.h"
#include "core/printable.h"
#include "core/process.h"
#include "core/spelling.h"
#include "core/version.h"

namespace stoker::cli {
namespace {

// In every command, the arguments of these names are paths.
constexpr std::array kPathArguments = {"model",       "input",  "--data", "--out",
                                       "--init",      "--from", "--val",  "--tokenizer",
                                       "--hellaswag", "--core", "--trace"};

int64_t parse_count(const std::string& flag, const std::string& typed, double kilo) {
  int64_t exact = 0;  // a seed may have more digits than a double holds
  const auto [end, error] = std::from_chars(typed.data(), typed.data() + typed.size(), exact);
  if (error == std::errc() && end == typed.data() + typed.size()) return exact;
  const auto number = parse_number(typed, kilo);
  // 1.1B is not exactly whole in binary.
  if (!number || std::abs(*number) > 1e18 ||
      std::abs(*number - std::round(*number)) > 1e-14 * std::abs(*number)) {
    fail_input("{} needs a whole number such as 8192, 8k or 1e9, not \"{}\"", flag, typed);
  }
  note_commas(flag, typed, std::to_string(std::llround(*number)));
  return std::llround(*number);
}

template <typename T>
CLI::Option* add_count(CLI::App& app, const std::string& name, T& target, double kilo,
                       const std::string& help) {
  const auto assign = [name, &target, kilo](const std::string& typed) {
    target = parse_count(name, typed, kilo);
  };
  return app.add_option_function<std::string>(name, assign, help)->type_name("INT");
}

// CLI11 would only say that a command is required.
void check_command_words(const CLI::App& root, const std::vector<std::string>& arguments) {
  const CLI::App* app = &root;
  for (const std::string& word : arguments) {
    const auto commands = app->get_subcommands([](const CLI::App*) { return true; });
    if (commands.empty() || word.starts_with('-')) return;
    const std::string shown = word.substr(0, 60);
    app = *std::ranges::min_element(commands, {}, [&](const CLI::App* command) {
      return edit_distance(shown, command->get_name());
    });
    if (app->get_name() == word) continue;
    fail_input("unknown command '{}'; the nearest is {}. --help lists them all", shown,
               app->get_name());
  }
}

}  // namespace

Command Command::subcommand(const std::string& name, const std::string& description) {
  app_->require_subcommand(1);
  return {*app_->add_subcommand(name, description), *chosen_};
}

template <typename T>
void Command::option(const std::string& name, T& target, const std::string& help, Need need) {
  CLI::Option* added = nullptr;
  if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, std::optional<int64_t>>) {
    added = add_count(*app_, name, target, 1000, help);
  } else {
    added = app_->add_option(name, target, help);
  }
  if (std::ranges::count(kPathArguments, name) > 0) added->transform(expand_home);
  added->required(need == Need::required);
  // A list's flag would otherwise swallow the positional words that follow it.
  if (name.starts_with('-')) added->allow_extra_args(false);
}

#define STOKER_OPTION_TYPE(...) \
  template void Command::option(const std::string&, __VA_ARGS__&, const std::string&, Need)
STOKER_OPTION_TYPE(std::string);
STOKER_OPTION_TYPE(int64_t);
STOKER_OPTION_TYPE(double);
STOKER_OPTION_TYPE(std::optional<std::string>);
STOKER_OPTION_TYPE(std::optional<int64_t>);
STOKER_OPTION_TYPE(std::optional<double>);
STOKER_OPTION_TYPE(std::vector<std::string>);

void Command::size_option(const std::string& name, std::optional<int64_t>& target,
                          const std::string& help) {
  add_count(*app_, name, target, 1024, help);
}

void Command::flag(const std::string& name, bool& target, const std::string& help) {
  app_->add_flag(name, target, help);
}

void Command::on_run(Action action) {
  app_->callback([chosen = chosen_, action = std::move(action)] { *chosen = action; });
}

int parse_and_run(const std::vector<std::string>& arguments,
                  const std::function<void(Command)>& define) {
  CLI::App app("Pre-trains GPT language models on an NVIDIA GPU or a CPU.", "stoker");
  app.set_version_flag("--version", std::string("stoker ") + version());
  Command::Action chosen;
  define(Command(app, chosen));
  check_command_words(app, arguments);
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));  // CLI11's order
  } catch (const CLI::ParseError& error) {
    std::ostringstream complaint;
    const int status = app.exit(error, std::cout, complaint);
    std::cerr << printable(complaint.str());
    return status == 0 ? 0 : 2;
  }
  return chosen ? chosen() : 0;
}

}  // namespace stoker::cli
