#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

#include "compile/body.h"

// What the emitters share. They write only names of their own and numbers, so nothing that a model
// calls its parts ever reaches a compiler.
namespace stoker::codegen {

// What a launch puts into the BodyArguments, which generated code calls `body`.
struct Binding {
  struct Word {
    Value value;  // its address; if absent, `number`
    int64_t number = 0;
    bool is_in_workspace = false;  // then `number` is an offset in bytes

    bool operator==(const Word&) const = default;
  };

  int word(const Word& wanted);
  // These three give the expression that reads the argument.
  std::string pointer(Value value, std::string_view type = "void");
  std::string number(int64_t value);
  std::string setting(double value);

  bool fits() const;

  std::vector<Word> words;
  std::vector<float> settings;
};

struct Code {
  std::string source;
  Binding binding;
  int shared_bytes = 0;  // beyond what the source declares

  // What a matmul's epilogue moves with the copy engine.
  struct Matrix {
    Value value;
    bool is_transposed = false;
  };
  std::vector<Matrix> matrices;
  int exchanged_sums = 0;
};

// Source text, indented by its braces.
class Text {
 public:
  template <typename... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    append(fmt::format(format, std::forward<Arguments>(arguments)...));
  }
  // `head` and then an opening brace.
  template <typename... Arguments>
  void open(fmt::format_string<Arguments...> head, Arguments&&... arguments) {
    append(fmt::format(head, std::forward<Arguments>(arguments)...) + " {");
    ++depth_;
  }
  void close(std::string_view tail = "") {
    --depth_;
    append("}" + std::string(tail));
  }

  const std::string& str() const { return text_; }

 private:
  void append(const std::string& line) { text_ += std::string(2 * depth_, ' ') + line + '\n'; }

  std::string text_;
  size_t depth_ = 0;
};

std::string type_of(const Step& step);
std::string name_in_source(DType type);

// A call that gives the column which the map reads for `column`.
std::string mapped(const ColumnMap& map, const std::string& column);

// A scalar op, a constant or a setting, on operands that are given as expressions.
std::string expression(const Body& body, const Step& step, const std::vector<std::string>& in,
                       Binding& binding);

// The position in its sequence of one of the body's rows.
std::string position_of(const std::string& row);

}  // namespace stoker::codegen
