#pragma once

#include <cstdint>

// The tokens of conversations carry two marks above their ids, in shards and in a step's rows. A
// token of plain text has neither, so the two can share a step.
namespace stoker {

inline constexpr int32_t kUnscored = 1 << 30;       // as a target, it adds no loss
inline constexpr int32_t kStartsExample = 1 << 29;  // nothing from here on sees what came before
inline constexpr int32_t kMarks = kUnscored | kStartsExample;

constexpr int32_t id_of(int32_t token) { return token & ~kMarks; }
constexpr bool is_scored(int32_t token) { return (token & kUnscored) == 0; }
constexpr bool starts_example(int32_t token) { return (token & kStartsExample) != 0; }

}  // namespace stoker
