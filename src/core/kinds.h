#pragma once

#include <cstdint>

// The small descriptions that the graph and the kernels share.
namespace stoker {

enum class MatmulLayout : uint8_t {
  nt,  // a(m, k) * b(n, k)^T: forward, and most FP8 products
  nn,  // a(m, k) * b(k, n): input gradients
  tn,  // a(k, m)^T * b(k, n): weight gradients
  tt,  // a(k, m)^T * b(n, k)^T: FP8 weight gradients on Hopper
};

constexpr bool transposes_a(MatmulLayout layout) {
  return layout == MatmulLayout::tn || layout == MatmulLayout::tt;
}
constexpr bool transposes_b(MatmulLayout layout) {
  return layout == MatmulLayout::nt || layout == MatmulLayout::tt;
}

// How rows of queries, keys and values divide into heads. Row r of a batch is position r % length
// of its sequence.
struct HeadLayout {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t length = 0;
  int64_t key_size = 0;  // of q's and k's heads where they are narrower than v's

  constexpr int64_t query_size() const { return key_size > 0 ? key_size : head_size; }
  constexpr int64_t query_width() const { return heads * query_size(); }
  constexpr int64_t key_width() const { return kv_heads * query_size(); }
  constexpr int64_t value_width() const { return kv_heads * head_size; }
  bool operator==(const HeadLayout&) const = default;
};

// A token's odds are its probability over the target's, times e^-kOddsShift, and at most
// e^kLargestLogOdds. The shift centres them in the range of f32 and bf16, so that a softmax needs
// no row maximum until a token is e^110 times as likely as the target.
inline constexpr float kOddsShift = 44;
inline constexpr float kLargestLogOdds = 66;
inline constexpr int64_t kOddsPerSum = 128;

// What changes from one optimizer step to the next. It lives in device memory, so that the
// update's launches can be recorded once.
struct UpdateSettings {
  float schedule = 1;        // multiplies every rate
  float gradient_scale = 1;  // multiplies every gradient: clipping
  float step = 1;            // updates so far, this one included: Adam's bias correction
  float muon_momentum = 0;
  float muon_decay = 0;
  float progress = 0;  // the share of the budget that is spent
};

struct MuonRule {
  float rate = 0;             // before the factor sqrt(max(1, rows / cols))
  float beta2 = 0;            // of the row or column variances
  int32_t iterations = 0;     // how many of kPolarExpress to apply
  float norm_margin = 1.02F;  // the iterations start from X over this many times its norm
  bool balance_rows = false;  // before them, every row gets the same norm
  bool fixed_norm = false;    // after them, X gets the norm of an orthogonal matrix
};

inline constexpr float kLeastMuonNorm = 1e-6F;  // keeps a zero gradient from dividing by zero

// Each row (a, b, c) is one step X = aX + (bA + cA^2)X, with A = XX^T, towards an orthogonal X.
// From "The Polar Express" (Amsel et al., 2025).
inline constexpr double kPolarExpress[5][3] = {
    {8.156554524902461, -22.48329292557795, 15.878769915207462},
    {4.042929935166739, -2.808917465908714, 0.5000178451051316},
    {3.8916678022926607, -2.772484153217685, 0.5060648178503393},
    {3.285753657755655, -2.3681294933425376, 0.46449024233003106},
    {2.3465413258596377, -1.7097828382687081, 0.42323551169305323}};

}  // namespace stoker
