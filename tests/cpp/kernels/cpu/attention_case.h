// One attention problem with all its tensors, and its results in float64.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "arrays.h"
#include "kernels/cpu/cpu.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::cpu::test {

struct Sizes {
  int batch = 1;
  int q_rows = 0;
  int k_rows = 0;
  int heads = 1;
  int kv_heads = 1;
  int head_dim = 32;
};

/// Inputs start random, and outputs as NaN.
struct AttentionCase {
  explicit AttentionCase(Sizes s, DType dtype = DType::kFloat32,
                         Layout layout = Layout::kContiguous)
      : q({s.batch, s.q_rows, s.heads, s.head_dim}, dtype, layout),
        k({s.batch, s.k_rows, s.kv_heads, s.head_dim}, dtype, layout),
        // In fp32, as a rounded output would move the gradients by more than their own rounding.
        out(q.shape(), DType::kFloat32, layout),
        lse({s.batch, s.q_rows, s.heads, 1}, DType::kFloat32, layout) {
    problem.batch = s.batch;
    problem.q_rows = s.q_rows;
    problem.k_rows = s.k_rows;
    problem.heads = s.heads;
    problem.kv_heads = s.kv_heads;
    problem.head_dim = s.head_dim;
    problem.scale = 1 / std::sqrt(static_cast<float>(s.head_dim));
    std::mt19937 random(1);
    for (Array* input : {&q, &k, &v, &dout, &dlse}) input->randomize(random);
  }

  void pack(std::vector<int> offsets_q, std::vector<int> offsets_k) {
    cu_q = std::move(offsets_q);
    cu_k = std::move(offsets_k);
    problem.batch = static_cast<int>(cu_q.size()) - 1;
    problem.cu_seqlens_q.data = cu_q.data();
    problem.cu_seqlens_k.data = cu_k.data();
  }

  AttentionForwardParams forward_params() {
    return {problem, q.view(), k.view(), v.view(), out.view(), lse.row_view()};
  }
  AttentionBackwardParams backward_params() {
    return {problem,        q.view(),        k.view(),  v.view(),  out.view(), dout.view(),
            lse.row_view(), dlse.row_view(), dq.view(), dk.view(), dv.view()};
  }
  void run(int threads = 2) {
    if (q.size() > 0) attention_forward(forward_params(), threads);
    attention_backward(backward_params(), threads);
  }

  AttentionProblem problem;
  std::vector<int> cu_q, cu_k;
  Array q, k, out, lse;
  Array v = k, dout = q, dlse = lse, dq = q, dk = k, dv = k;
};

/// Attention and its gradients from their definitions, a query at a time.
class Reference {
 public:
  explicit Reference(AttentionCase& c) : c_(c) {
    for (int index = 0; index < c.problem.batch; ++index) {
      const Sequence sequence = sequence_at(c.problem, index);
      for (int i = 0; i < sequence.q_len; ++i) {
        for (int head = 0; head < c.problem.heads; ++head) add_query(sequence, i, head);
      }
    }
  }

  /// dq and dk can cancel to nothing; `term_size` is then the size of what cancelled.
  void expect_match(double term_size = 0) {
    EXPECT_TRUE(is_close(c_.out, out_));
    EXPECT_TRUE(is_close(c_.lse, lse_));
    EXPECT_TRUE(is_close(c_.dq, dq_, term_size));
    EXPECT_TRUE(is_close(c_.dk, dk_, term_size));
    EXPECT_TRUE(is_close(c_.dv, dv_));
  }

 private:
  using Values = std::vector<double>;

  [[nodiscard]] double dot(const double* a, const double* b) const {
    return std::inner_product(a, a + dim_, b, 0.0);
  }
  void add_scaled(double factor, const double* from, double* to) const {
    for (int d = 0; d < dim_; ++d) to[d] += factor * from[d];
  }

  void add_query(const Sequence& s, int i, int head) {
    const int query = c_.q.index(s.batch, s.q_start + i, head);
    const int kv_head = head / (c_.problem.heads / c_.problem.kv_heads);
    const double scale = c_.problem.scale;
    std::vector<std::pair<int, double>> scores;
    double max = -kInf;
    for (int j = std::max(i + s.low, 0); j <= std::min(i + s.high, s.k_len - 1); ++j) {
      const int key = c_.k.index(s.batch, s.k_start + j, kv_head);
      scores.emplace_back(key, scale * dot(&q_[query], &k_[key]));
      max = std::max(max, scores.back().second);
    }
    double sum = 0;
    for (const auto& [key, score] : scores) sum += std::exp(score - max);
    lse_[query / dim_] = max + std::log(sum);
    for (const auto& [key, score] : scores) {
      add_scaled(std::exp(score - max) / sum, &v_[key], &out_[query]);
    }
    const double delta = dot(&dout_[query], &out_[query]) - dlse_[query / dim_];
    for (const auto& [key, score] : scores) {
      const double p = std::exp(score - max) / sum;
      const double ds = scale * p * (dot(&dout_[query], &v_[key]) - delta);
      add_scaled(p, &dout_[query], &dv_[key]);
      add_scaled(ds, &q_[query], &dk_[key]);
      add_scaled(ds, &k_[key], &dq_[query]);
    }
  }

  AttentionCase& c_;
  int dim_ = c_.problem.head_dim;
  Values q_ = c_.q.values(), k_ = c_.k.values(), v_ = c_.v.values();
  Values dout_ = c_.dout.values(), dlse_ = c_.dlse.values();
  Values out_ = Values(q_.size()), lse_ = Values(dlse_.size(), -kInf);
  Values dq_ = Values(q_.size()), dk_ = Values(k_.size()), dv_ = Values(k_.size());
};

inline void run_and_check(AttentionCase& c, double term_size = 0) {
  c.run();
  Reference(c).expect_match(term_size);
}

}  // namespace fulmen::kernels::cpu::test
