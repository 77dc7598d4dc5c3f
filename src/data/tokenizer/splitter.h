#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace stoker {

// Cuts text into the words that BPE works within. Any thread may split.
class Splitter {
 public:
  // Patterns are in Oniguruma's syntax, as in tokenizer.json. `name` stands for them in errors.
  Splitter(const std::vector<std::string>& patterns, std::string name);

  // Whether the pattern is sound, and means here what it does in Oniguruma.
  static bool accepts(const std::string& pattern);

  // Appends each match and each gap between matches. The text must be valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& words) const;

 private:
  struct Pattern;

  void split_from(size_t stage, std::string_view text, std::vector<std::string_view>& words) const;

  std::vector<std::shared_ptr<const Pattern>> patterns_;
  std::string name_;
};

}  // namespace stoker
