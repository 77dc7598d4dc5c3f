#include <array>
#include <limits>

#include "backend/cpu/blas.h"
#include "backend/cpu/formats.h"
#include "backend/cpu/interpreter.h"
#include "backend/cpu/kernels.h"

// Attention a tile of scores at a time, so that memory does not grow with the length squared. A
// tile is (keys, queries): each query's softmax then runs down a column, and vectors run across.
namespace stoker::cpu {
namespace {

constexpr int64_t kQueries = 64;
constexpr int64_t kKeys = 64;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

using PerQuery = std::array<float, kQueries>;

using Triple = std::array<Matrix, 3>;  // queries, keys and values

// One head of one sequence. Keys and values come from `cache` when there is one.
struct Head {
  Matrix q, k, v;

  Head(const Triple& all, const HeadLayout& layout, int64_t sequence, int64_t head,
       Matrix cache = {}) {
    const int64_t size = layout.query_size(), v_size = layout.head_size;
    const int64_t first = sequence * layout.length;
    const int64_t kv_head = head / (layout.heads / layout.kv_heads);
    q = all[0].block(first, layout.length, head * size, size);
    k = cache ? cache.col_range(kv_head * size, size)
              : all[1].block(first, layout.length, kv_head * size, size);
    v = cache ? cache.col_range(layout.key_width() + kv_head * v_size, v_size)
              : all[2].block(first, layout.length, kv_head * v_size, v_size);
  }
};

// to = factor * from^T, in the first from.rows of its kQueries columns
Matrix transpose(Matrix from, float factor, Matrix to) {
  for (int64_t i = 0; i < from.rows; ++i) {
    for (int64_t c = 0; c < from.cols; ++c) to.data[c * kQueries + i] = factor * from[i][c];
  }
  return to.col_range(0, from.rows);
}

void clear(Matrix matrix) {
  for (int64_t r = 0; r < matrix.rows; ++r) std::fill_n(matrix[r], matrix.cols, 0.0F);
}

// What the forward and backward passes share.
class Scores {
 public:
  // Up to kQueries queries of one head, from position `first`.
  struct Block {
    Head head;
    int64_t first, count;
    Matrix queries;  // scaled and transposed
    Matrix out;
    float* log_sum_exp;
    std::array<int32_t, kQueries> first_key;

    int64_t end() const { return first + count; }
  };

  Scores(Context& cpu, const op::Attention& op, Matrix out)
      : layout_(op.heads),
        window_(op.window),
        qkv_{widen(cpu, op.q), widen(cpu, op.k), widen(cpu, op.v)},
        cache_(cpu(op.cache)),
        out_(out),
        log_sum_exp_(cpu(op.log_sum_exp)),
        starts_(cpu.address<int32_t>(op.first_keys)),
        queries_(cpu.thread_scratch(op.heads.query_size(), kQueries)),
        tile_(cpu.thread_scratch(kKeys, kQueries)) {}

  float scale() const { return 1 / std::sqrt(static_cast<float>(layout_.query_size())); }

  Block begin_block(int64_t sequence, int64_t head, int64_t first) const {
    const int64_t count = std::min(kQueries, layout_.length - first);
    const int64_t row = sequence * layout_.length + first;
    const Head operands(qkv_, layout_, sequence, head, cache_);
    const int64_t past = operands.k.rows - operands.q.rows;
    Block block{operands,
                past + first,
                count,
                transpose(operands.q.row_range(first, count), scale(), queries_.mine()),
                out_.block(row, count, head * layout_.head_size, layout_.head_size),
                log_sum_exp_[sequence * layout_.heads + head] + first,
                {}};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = starts_ != nullptr ? starts_[row + i] : 0;
      block.first_key[i] = static_cast<int32_t>(std::max(start, block.first + i - window_));
    }
    if (count < kQueries) clear(tile_.mine());  // loops run over the spare columns too
    return block;
  }

  // The block's masked scores against up to kKeys keys, from position `key`.
  Matrix tile(const Block& block, int64_t key) const {
    const Matrix scores = tile_.mine().row_range(0, std::min(kKeys, block.end() - key));
    multiply(MatmulLayout::nn, block.head.k.row_range(key, scores.rows), block.queries,
             scores.col_range(0, block.count));
    const bool all_seen = key >= block.first_key[block.count - 1] && key + kKeys <= block.first;
    for (int64_t j = 0; !all_seen && j < scores.rows; ++j) {
      const auto position = static_cast<int32_t>(key + j);
      const auto own_query = static_cast<int32_t>(position - block.first);
      float* row = scores[j];
#pragma omp simd
      for (int32_t i = 0; i < kQueries; ++i) {
        const float unless_future = i < own_query ? kHidden : row[i];
        row[i] = position < block.first_key[i] ? kHidden : unless_future;
      }
    }
    return scores;
  }

 private:
  HeadLayout layout_;
  int64_t window_;
  Triple qkv_;
  Matrix cache_, out_, log_sum_exp_;
  const int32_t* starts_;
  ThreadScratch queries_, tile_;
};

// The online softmax: whenever a query's largest score rises, what was summed so far shrinks.
void attend(const Scores& scores, const Scores::Block& block) {
  PerQuery most, total{};
  most.fill(std::numeric_limits<float>::lowest());
  clear(block.out);
  for (int64_t key = block.first_key[0]; key < block.end(); key += kKeys) {
    const Matrix tile = scores.tile(block, key);
    PerQuery shrink = most;
    for (int64_t j = 0; j < tile.rows; ++j) {
      const float* row = tile[j];
#pragma omp simd
      for (int64_t i = 0; i < kQueries; ++i) most[i] = row[i] > most[i] ? row[i] : most[i];
    }
    for (int64_t i = 0; i < kQueries; ++i) {
      shrink[i] = fast_exp(shrink[i] - most[i]);
      total[i] *= shrink[i];
    }
    for (int64_t j = 0; j < tile.rows; ++j) {
      float* row = tile[j];
#pragma omp simd
      for (int64_t i = 0; i < kQueries; ++i) {
        row[i] = fast_exp(row[i] - most[i]);
        total[i] += row[i];
      }
    }
    for (int64_t i = 0; i < block.count; ++i) {
      set_scaled(block.out[i], shrink[i], block.out[i], block.out.cols);
    }
    multiply(MatmulLayout::tn, tile.col_range(0, block.count),
             block.head.v.row_range(key, tile.rows), block.out, 1);
  }
  for (int64_t i = 0; i < block.count; ++i) {
    set_scaled(block.out[i], 1 / total[i], block.out[i], block.out.cols);
    block.log_sum_exp[i] = most[i] + std::log(total[i]);
  }
}

// With p the probabilities, d_score = p * (d_p - d_out . out). Adds to all three of `d`.
// `out_dots` may be null.
void attend_backward(const Scores& scores, const Scores::Block& block, Matrix d_out,
                     const float* out_dots, const Head& d, Matrix d_out_transposed, Matrix d_tile) {
  PerQuery log_sum_exp{}, mean_d_p{};
  for (int64_t i = 0; i < block.count; ++i) {
    log_sum_exp[i] = block.log_sum_exp[i];
    mean_d_p[i] = out_dots != nullptr ? out_dots[i] : dot(d_out[i], block.out[i], d_out.cols);
  }
  d_out_transposed = transpose(d_out, 1, d_out_transposed);
  if (block.count < kQueries) clear(d_tile);
  const Matrix q = block.head.q.row_range(block.first, block.count);
  const Matrix d_q = d.q.row_range(block.first, block.count);
  for (int64_t key = block.first_key[0]; key < block.end(); key += kKeys) {
    const Matrix tile = scores.tile(block, key);
    const int64_t keys = tile.rows;
    const Matrix p = tile.col_range(0, block.count);
    const Matrix d_scores = d_tile.block(0, keys, 0, block.count);
    multiply(MatmulLayout::nn, block.head.v.row_range(key, keys), d_out_transposed, d_scores);
    for (int64_t j = 0; j < keys; ++j) {
      float *row = tile[j], *d_row = d_tile[j];
#pragma omp simd
      for (int64_t i = 0; i < kQueries; ++i) {
        row[i] = fast_exp(row[i] - log_sum_exp[i]);
        d_row[i] = row[i] * (d_row[i] - mean_d_p[i]);
      }
    }
    multiply(MatmulLayout::nn, p, d_out, d.v.row_range(key, keys), 1);
    multiply(MatmulLayout::nn, d_scores, q, d.k.row_range(key, keys), 1, scores.scale());
    multiply(MatmulLayout::tn, d_scores, block.head.k.row_range(key, keys), d_q, 1, scores.scale());
  }
}

}  // namespace

void run(Context& cpu, const op::Attention& op) {
  const Matrix k = cpu(op.k), v = cpu(op.v), cache = cpu(op.cache), out = result_of(cpu, op.out);
  cpu.for_each_row(cache ? k.rows : 0, [&](int64_t r) {
    std::copy_n(v[r], v.cols, std::copy_n(k[r], k.cols, cache[cache.rows - k.rows + r]));
  });
  const Scores scores(cpu, op, out);
  const int64_t blocks = ceil_div(op.heads.length, kQueries);
  const int64_t sequences = op.q.rows / op.heads.length;
  cpu.for_each_task(sequences * op.heads.heads * blocks, [&](int64_t task) {
    const int64_t head = task / blocks;
    const int64_t first = (blocks - 1 - task % blocks) * kQueries;  // the longest first
    attend(scores, scores.begin_block(head / op.heads.heads, head % op.heads.heads, first));
  });
  put_in_place(cpu, out, op.out);
  if (op.fp8) quantize(cpu, widen(cpu, op.out), op.fp8);
}

// A task is one KV head of one sequence, so that no two add to the same gradient.
void run(Context& cpu, const op::AttentionBackward& op) {
  const Scores scores(cpu, op.forward, widen(cpu, op.forward.out));
  const HeadLayout& layout = op.forward.heads;
  const Matrix d_out = widen(cpu, op.d_out), dots = cpu(op.out_dots);
  Triple d_qkv;
  for (size_t part = 0; part < d_qkv.size(); ++part) {
    const Body& ending = op.endings[part];
    d_qkv[part] =
        ending ? cpu.scratch(ending.rows, ending.cols) : result_of(cpu, op.gradients[part]);
  }
  const ThreadScratch d_out_transposed = cpu.thread_scratch(layout.head_size, kQueries);
  const ThreadScratch d_tile = cpu.thread_scratch(kKeys, kQueries);
  const int64_t group = layout.heads / layout.kv_heads;
  cpu.for_each_task(d_out.rows / layout.length * layout.kv_heads, [&](int64_t task) {
    const int64_t sequence = task / layout.kv_heads;
    const int64_t first_head = task % layout.kv_heads * group;
    for (int64_t head = first_head; head < first_head + group; ++head) {
      const Head d(d_qkv, layout, sequence, head);
      clear(d.q);
      if (head == first_head) {
        clear(d.k);
        clear(d.v);
      }
      for (int64_t first = 0; first < layout.length; first += kQueries) {
        const Scores::Block block = scores.begin_block(sequence, head, first);
        const int64_t row = sequence * layout.length + first;
        const Matrix d_block =
            d_out.block(row, block.count, head * layout.head_size, layout.head_size);
        attend_backward(scores, block, d_block, dots ? dots[head] + row : nullptr, d,
                        d_out_transposed.mine(), d_tile.mine());
      }
    }
  });
  for (size_t part = 0; part < d_qkv.size(); ++part) {
    if (op.endings[part]) {
      Interpreter(cpu, op.endings[part]).run_all(cpu, {&d_qkv[part], 1});
    } else {
      put_in_place(cpu, d_qkv[part], op.gradients[part]);
    }
  }
}

}  // namespace stoker::cpu
