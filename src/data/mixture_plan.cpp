#include "data/mixture_plan.h"

#include <toml++/toml.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <functional>
#include <map>
#include <sstream>

#include "core/error.h"
#include "core/files.h"
#include "core/spelling.h"
#include "core/text.h"

namespace stoker {
namespace {

constexpr int64_t kMostFileBytes = 1 << 16;
constexpr int64_t kMostDots = 2048;  // toml++ recurses once for each dot of a key

using Weights = std::map<std::string, double>;

// A name becomes part of the names of figures, as in val_loss_web.
bool is_name_letter(uint8_t letter) {
  return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
}

std::optional<double> parse_weight(std::string_view typed) {
  typed = trimmed(typed);
  if (!typed.ends_with('%')) return parse_number(typed);
  const std::optional<double> percent = parse_number(typed.substr(0, typed.size() - 1));
  return percent ? std::optional(*percent / 100) : std::nullopt;
}

// A source that `weights` leaves out has none.
void add_stage(int64_t from_tokens, const Weights& weights, const std::string& where,
               MixturePlan& plan) {
  Stage stage{from_tokens, std::vector<double>(plan.names.size())};
  double total = 0;
  for (const auto& [name, weight] : weights) {
    const auto known = std::ranges::find(plan.names, name);
    if (known == plan.names.end()) {
      fail_input("{}: {} is not among the sources, which are {}", where, name,
                 listed({plan.names.begin(), plan.names.end()}));
    }
    if (!(weight >= 0 && weight <= 1e18)) {
      fail_input("{}: the weight of {} must be a number of 0 or more", where, name);
    }
    total += stage.shares[known - plan.names.begin()] = weight;
  }
  if (total == 0) fail_input("{}: no source has a weight; give at least one", where);
  for (double& share : stage.shares) share /= total;
  plan.stages.push_back(std::move(stage));
}

// web:0.7,code:0.3
std::optional<MixturePlan> parse_mixture_list(const std::string& list) {
  std::map<std::string, std::string> paths;
  Weights weights;
  std::istringstream items(list);
  for (std::string item; std::getline(items, item, ',');) {
    const size_t colon = item.rfind(':');
    const auto weight =
        colon == std::string::npos ? std::nullopt : parse_weight(item.substr(colon + 1));
    if (!weight && paths.empty()) return std::nullopt;
    if (!weight)
      fail_input("{} in {} has no weight; write a mixture as web:0.7,code:0.3", item, list);
    const std::string path(trimmed(std::string_view(item).substr(0, colon)));
    std::string stem = file_name(path);
    stem = stem.substr(0, stem.find('.', 1));
    std::ranges::replace_if(stem, std::not_fn(is_name_letter), '_');
    std::string name = stem;
    for (int copy = 2; paths.contains(name); ++copy) name = fmt::format("{}_{}", stem, copy);
    paths[name] = path;
    weights[name] = *weight;
  }
  if (paths.empty()) return std::nullopt;
  MixturePlan plan;
  for (const auto& [name, path] : paths) {
    plan.names.push_back(name);
    plan.paths.push_back(path);
  }
  add_stage(0, weights, list, plan);
  return plan;
}

void require_only(const toml::table& table, std::string_view first, std::string_view second,
                  const std::string& where) {
  for (const auto& [key, value] : table) {
    if (key.str() == first || key.str() == second) continue;
    fail_input("{}: a mixture has no key {} here, only {} and {}", where, key.str(), first, second);
  }
}

// NaN for what is no number.
double number_of(const toml::node& node) {
  if (const auto* text = node.as_string()) return parse_weight(text->get()).value_or(NAN);
  return node.is_number() ? node.value<double>().value_or(NAN) : NAN;
}

void read_stage(const toml::node& node, const std::string& path, MixturePlan& plan) {
  const std::string where = fmt::format("{}, line {}", path, node.source().begin.line);
  const toml::table& stage = *node.as_table();
  require_only(stage, "from_tokens", "weights", where);
  const double from = stage.contains("from_tokens") ? number_of(stage.at("from_tokens")) : 0;
  const bool in_order = plan.stages.empty()
                            ? from == 0
                            : from >= static_cast<double>(plan.stages.back().from_tokens + 1);
  if (!in_order || from > 1e18) {
    fail_input(
        "{}: from_tokens must be 0 in the first stage, and then a count of tokens that grows from "
        "stage to stage, such as 2e9",
        where);
  }
  const toml::table* given = stage["weights"].as_table();
  if (given == nullptr) fail_input("{}: a stage needs weights = {{ NAME = NUMBER, ... }}", where);
  Weights weights;
  for (const auto& [name, weight] : *given) weights[std::string(name.str())] = number_of(weight);
  add_stage(std::llround(from), weights, where, plan);
}

}  // namespace

MixturePlan parse_mixture_file(std::string_view text, const std::string& path) {
  if (std::ranges::count(text, '.') > kMostDots) {
    fail_input("{} has more than {} dots, too many for a mixture; check the path", path, kMostDots);
  }
  toml::table root;
  try {
    root = toml::parse(text);
  } catch (const toml::parse_error& error) {
    fail_input("{}, line {}: {}", path, error.source().begin.line, error.description());
  }
  require_only(root, "sources", "stages", path);
  const toml::table* sources = root["sources"].as_table();
  const toml::array* stages = root["stages"].as_array();
  if (sources == nullptr || stages == nullptr || !stages->is_array_of_tables()) {
    fail_input("{} is no mixture: that needs a [sources] table and at least one [[stages]]", path);
  }
  MixturePlan plan;
  for (const auto& [name, node] : *sources) {
    const std::string source = node.value_or("");
    if (name.empty() || !std::ranges::all_of(name.str(), is_name_letter) || source.empty()) {
      fail_input(
          "{}, line {}: write a source as name = \"PATH\", with letters, digits, - and _ in its "
          "name",
          path, node.source().begin.line);
    }
    plan.names.emplace_back(name.str());
    const bool rooted = source.starts_with('/') || source.starts_with('~');
    plan.paths.push_back(rooted ? source : join_path(parent_folder(path), source));
  }
  for (const toml::node& stage : *stages) read_stage(stage, path, plan);
  return plan;
}

std::optional<MixturePlan> find_mixture_plan(const std::string& data) {
  if (!path_exists(data)) return parse_mixture_list(data);
  const std::string path = is_folder(data) ? join_path(data, "mixture.toml") : data;
  if (!lower_case(path).ends_with(".toml") || !path_exists(path)) return std::nullopt;
  return parse_mixture_file(read_text_file(path, kMostFileBytes), path);
}

}  // namespace stoker
