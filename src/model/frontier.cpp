#include "model/frontier.h"

#include <fmt/format.h>

namespace stoker {

using ir::Label;

Expr Frontier::ngram(const std::string& name, int64_t order, int64_t cols) {
  const Expr rows = ngram_hash(tokens, order, config.ngram_rows, ++tables_);
  return sparse_embedding(name, rows, config.ngram_rows, cols);
}

Expr Frontier::gate(const std::string& name, Expr n, int64_t heads) {
  return 2 * sigmoid(linear(name, slice(n, 0, config.gate_channels), heads, {}));
}

std::map<std::string, ir::Match> Frontier::matches() {
  std::map<std::string, ir::Match> found;
  if (config.match > 0) found["match"] = longest_match(tokens, config.match);
  if (config.near_match > 0) found["near_match"] = longest_match(tokens, config.near_match);
  return found;
}

// A token comes with the n-grams that end in it, and with what followed them the last time.
Expr Frontier::look_up() {
  Expr x = Decoder::look_up();
  for (const char digit : config.input_ngrams) {
    if (digit == '0' || config.ngram_rows == 0) continue;
    const Label label(graph, "ngram");
    x = x + ngram(fmt::format("ngram_embed.{}", tables_), digit - '0', config.width);
  }
  const Label label(graph, "match");
  for (const auto& [name, match] : matches()) {
    x = x + embedding(name + "_embed", match.next, config.vocab, config.width, {});
  }
  if (config.match == 0) return x;
  const Expr length = longest_match(tokens, config.match).length;
  return x + 0.5 * embedding("match_length_embed", length, config.match + 1, config.width, {});
}

Expr Frontier::values(Expr n, Expr v) {
  v = Decoder::values(n, v);
  const int64_t order = config.value_ngrams[layer() % config.value_ngrams.size()] - '0';
  if (order == 0 || config.ngram_rows == 0) return v;
  const Label label(graph, "ngram");
  const Expr entries = ngram("ngram_embed", order, v.cols());
  return v + gate("ngram_gate", n, config.kv_heads) * entries;
}

Expr Frontier::attend(Expr n, Expr q, Expr k, Expr v) {
  // Where the channels that barely turn come from the key before, one layer can find what followed
  // an earlier copy of the query's token.
  if (config.key_shift && !config.is_windowed(layer())) {
    const Label label(graph, "key_shift");
    const int64_t half = config.head_size / 2;
    k = where(tile(column(graph, half) < half / 2, k.cols()), k, shift(k));
  }
  Expr heads = Decoder::attend(n, q, k, v);
  const Label label(graph, "head_gate");
  if (config.head_norm) heads = rms(heads, config.head_size);
  return config.head_gate ? heads * gate("head_gate", n, config.heads) : heads;
}

Expr Frontier::mlp(Expr n) {
  const Expr y = Decoder::mlp(n);
  return config.mlp_output_norm ? rms(y) : y;
}

// Adding a token's row of the head to the head's input raises that token's logit. The stream says
// how far to trust each match.
Expr Frontier::norm(const std::string& name, Expr x) {
  const Expr n = Decoder::norm(name, x);
  if (name != "final_norm" || !config.match_pointer) return n;
  const Label label(graph, "match_pointer");
  Expr pointed = n;
  for (const auto& [kind, match] : matches()) {
    const Expr trust = 8 * mean(n * vector(kind + "_trust", config.width, {}));
    pointed = pointed + trust * detach(rms(gather(head(), match.next)));
  }
  return pointed;
}

}  // namespace stoker
