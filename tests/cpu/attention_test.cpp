#include <gtest/gtest.h>

#include "cpu/truths.h"
#include "model/layers.h"

namespace stoker::testing {
namespace {

int64_t packed_width(const HeadLayout& heads) {
  return heads.query_width() + heads.key_width() + heads.value_width();
}

std::array<Value, 3> parts_of(Value qkv, const HeadLayout& heads) {
  return {qkv.col_range(0, heads.query_width()),
          qkv.col_range(heads.query_width(), heads.key_width()),
          qkv.col_range(heads.query_width() + heads.key_width(), heads.value_width())};
}

Value qkv_of(const op::Attention& op) { return op.q.view(0, op.q.rows, op.q.pitch()); }

op::Attention attention_of(Workbench& w, Value qkv, const HeadLayout& heads, int64_t window) {
  const auto [q, k, v] = parts_of(qkv, heads);
  return {.q = q,
          .k = k,
          .v = v,
          .heads = heads,
          .window = window,
          .out = w.blank(qkv.rows, heads.query_width()),
          .log_sum_exp = w.blank(qkv.rows / heads.length * heads.heads, heads.length)};
}

void expect_right(Workbench& w, const op::Attention& op, double tolerance) {
  SCOPED_TRACE(::testing::Message() << "length " << op.heads.length << ", window " << op.window);
  Table qkv = w[qkv_of(op)];
  const auto truth = [&] { return true_attention(qkv, op.heads, op.window, w[op.first_keys]); };
  const Value d_qkv = w.blank(qkv.rows, qkv.cols);
  const op::AttentionBackward back{
      op, w.random(qkv.rows, op.out.cols), {}, parts_of(d_qkv, op.heads)};
  w.run(op);
  w.run(back);
  EXPECT_LT(relative_error(w[op.out], truth()), tolerance);
  EXPECT_LT(w.gradient_error(d_qkv, qkv, back.d_out, truth), tolerance);
}

TEST(Attention, GroupsAndWindowsMatchFloat64) {
  Workbench w;
  for (const HeadLayout heads : {HeadLayout{4, 2, 6, 131}, {3, 1, 18, 65}, {1, 1, 4, 200}}) {
    for (const int64_t window : {0, 1, 17, 64, 1000}) {
      const Value qkv = w.random(2 * heads.length, packed_width(heads));
      expect_right(w, attention_of(w, qkv, heads, window), kRounding);
    }
  }
}

// A score of -120 has a rounding error of 1e-5, which is its probability's relative error.
TEST(Attention, VeryNegativeScoresAreRightAtAnyLength) {
  Workbench w;
  for (const int64_t length : {1, 63, 65, 192, 704}) {
    Table qkv = 0.3 * w.random_table(length, 12);
    for (int64_t r = 0; r < length; ++r) {
      qkv(r, 0) += 15.5;
      qkv(r, 4) -= 15.5;
    }
    expect_right(w, attention_of(w, w.put(qkv), {1, 1, 4, length}, length), 1e-4);
  }
}

TEST(Attention, DocumentsHideWhatCameBefore) {
  Workbench w;
  const HeadLayout heads{2, 1, 8, 150};
  std::vector<int32_t> tokens(300, 1);
  for (const int place : {3, 64, 65, 140, 220}) tokens[place] = 0;
  op::Attention op = attention_of(w, w.random(300, packed_width(heads)), heads, 70);
  op.first_keys = w.compute(
      {w.integers(tokens)},
      [&](const auto& in) { return as_index(document_starts(in[0], 0), heads.length); },
      heads.length);
  const Table starts = w[op.first_keys];
  for (const auto& [row, start] : {std::pair{2, 0}, {3, 3}, {139, 65}, {150, 0}, {299, 70}}) {
    EXPECT_EQ(starts(row, 0), start) << row;
  }
  expect_right(w, op, kRounding);
}

TEST(Attention, AKeyReachesOnlyTheQueriesInItsWindow) {
  Workbench w;
  const HeadLayout heads{1, 1, 8, 200};
  for (const int64_t window : {0, 1, 17, 200}) {
    for (const int64_t changed : {63, 64, 128}) {
      Table qkv = w.random_table(heads.length, packed_width(heads));
      const op::Attention op = attention_of(w, w.put(qkv), heads, window);
      w.run(op);
      const Table before = w[op.out];
      for (int64_t c = 0; c < qkv.cols; ++c) qkv(changed, c) += 1;
      w.write(qkv_of(op), qkv);
      w.run(op);
      const Table after = w[op.out];
      for (int64_t r = 0; r < heads.length; ++r) {
        EXPECT_EQ(after(r, 0) != before(r, 0), r >= changed && r <= changed + window) << r;
      }
    }
  }
}

TEST(Attention, WorkspaceDoesNotGrowWithLength) {
  Workbench w;
  const auto bytes = [&](int64_t length) {
    const HeadLayout heads{2, 1, 8, length};
    const op::Attention op = attention_of(w, w.blank(length, packed_width(heads)), heads, length);
    return w.target().workspace_bytes(op::AttentionBackward{op, op.out, {}, {op.q, op.k, op.v}});
  };
  EXPECT_EQ(bytes(1024), bytes(4096));
}

}  // namespace
}  // namespace stoker::testing
