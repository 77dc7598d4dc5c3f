#include "data/tokenizer.h"

#include "data/tokenizer/model.h"
#include "fuzz_target.h"

void stoker::fuzz(std::string_view input) {
  const Tokenizer tokenizer = Tokenizer::from_json(std::string(input), "input");
  if (!tokenizer.model().spec().needs_library.empty()) return;
  for (const int32_t id : tokenizer.encode(input)) require(id >= 0 && id < tokenizer.vocab_size());
}
