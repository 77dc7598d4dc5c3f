#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace stoker::cli {

inline constexpr const char* kSettingsHelp =
    "A preset or FILE.toml, perhaps a MODEL.py, then any section.key=value";
inline constexpr const char* kModelHelp =
    "A run folder, a safetensors file, a Hugging Face folder or hub id, or an llm.c .bin";

enum class Need : uint8_t { optional, required };

// One command's arguments. It hides CLI11, whose header takes seconds to compile in each file.
// Targets must outlive parsing: keep them in a shared_ptr that the action captures.
class Command {
 public:
  using Action = std::function<int()>;  // returns the exit status

  Command(CLI::App& app, Action& chosen) : app_(&app), chosen_(&chosen) {}

  Command subcommand(const std::string& name, const std::string& description);

  // A name without dashes is positional. T is std::string, int64_t, double, a std::optional of
  // one of those, or std::vector<std::string>, whose flag takes one value and may repeat. A whole
  // number may be typed as in a config: 8_192, 2**13, 8k or 1e9. A path's ~ is expanded if
  // command.cpp lists the name.
  template <typename T>
  void option(const std::string& name, T& target, const std::string& help,
              Need need = Need::optional);

  // A whole number in which k is 1024.
  void size_option(const std::string& name, std::optional<int64_t>& target,
                   const std::string& help);

  void flag(const std::string& name, bool& target, const std::string& help);

  void on_run(Action action);

 private:
  CLI::App* app_;
  Action* chosen_;
};

// Lets `define` add commands, parses the arguments (without the program's name) and runs the one
// chosen.
int parse_and_run(const std::vector<std::string>& arguments,
                  const std::function<void(Command)>& define);

}  // namespace stoker::cli
