// A paged cache with scattered pages, and a call of paged attention on it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "arrays.h"
#include "kernels/cpu/cpu.h"
#include "kernels/params/paged_attention.h"

namespace fulmen::kernels::cpu::test {

struct CacheShape {
  int page_size = 16;
  int kv_heads = 2;
  int head_dim = 32;
  DType dtype = DType::kFloat32;
  Layout layout = Layout::kContiguous;
};

/// Starts full of NaN, with -1 in the table past each length.
struct Cache {
  Cache(const std::vector<int>& sequence_lengths, CacheShape s, unsigned seed = 1)
      : shape(s),
        lengths(sequence_lengths),
        width(ceil_div(std::ranges::max(lengths), s.page_size) + 1),
        entries(lengths.size() * width),
        k({static_cast<int>(entries.size()), s.page_size, s.kv_heads, s.head_dim}, s.dtype,
          s.layout) {
    std::iota(entries.begin(), entries.end(), 0);
    std::shuffle(entries.begin(), entries.end(), std::mt19937(seed));
    for (int i = 0; i < std::ssize(entries); ++i) {
      if (i % width * s.page_size >= lengths[i / width]) entries[i] = -1;
    }
    for (int head = 0; head < s.kv_heads; ++head) {
      k_scales.push_back(0.7F + 0.2F * head);
      v_scales.push_back(1.3F + 0.1F * head);
    }
  }

  [[nodiscard]] int index(int sequence, int position, int head) const {
    return k.index(entries[sequence * width + position / shape.page_size],
                   position % shape.page_size, head);
  }

  /// The values follow from the sequences' lengths, wherever the pages lie.
  void randomize() {
    std::mt19937 random(2);
    std::uniform_real_distribution<double> uniform(-2, 2);
    for (int b = 0; b < std::ssize(lengths); ++b) {
      for (int position = 0; position < lengths[b]; ++position) {
        for (int i = 0; i < shape.kv_heads * shape.head_dim; ++i) {
          k.set(index(b, position, 0) + i, uniform(random));
          v.set(index(b, position, 0) + i, uniform(random));
        }
      }
    }
  }

  PagePools pools() {
    return {k.view(),
            v.view(),
            {k_scales.data(), 1},
            {v_scales.data(), 1},
            {entries.data(),
             width,
             1,
             {lengths.data()},
             k.shape().batch,
             shape.page_size,
             width * shape.page_size}};
  }

  CacheShape shape;
  std::vector<int> lengths;
  int width;
  std::vector<int> entries;
  Array k;
  Array v = k;
  std::vector<float> k_scales, v_scales;
};

/// Packed queries, and one spare row after them. Queries start random, and outputs as NaN.
struct PagedCase {
  PagedCase(Cache& paged, const std::vector<int>& offsets, int group)
      : cache(paged),
        cu_q(offsets),
        q({1, cu_q.back() + 1, group * cache.shape.kv_heads, cache.shape.head_dim},
          cache.shape.dtype == DType::kFloat8E4M3 ? DType::kBFloat16 : cache.shape.dtype,
          cache.shape.layout),
        out(q.shape(), DType::kFloat32, cache.shape.layout),
        lse({1, q.shape().rows, q.shape().heads, 1}) {
    problem.batch = static_cast<int>(cu_q.size()) - 1;
    problem.q_rows = q.shape().rows;
    problem.heads = q.shape().heads;
    problem.kv_heads = cache.shape.kv_heads;
    problem.head_dim = cache.shape.head_dim;
    problem.scale = 1 / std::sqrt(static_cast<float>(problem.head_dim));
    problem.cu_seqlens_q.data = cu_q.data();
    problem.window_right = 0;
    std::mt19937 random(3);
    q.randomize(random);
  }

  void run(int threads = 3) {
    paged_attention({problem, q.view(), cache.pools(), out.view(), lse.row_view(), batch_invariant},
                    threads);
  }

  /// Runs with and without batch_invariant, and compares with float64.
  void expect_right() {
    const std::vector<double> queries = q.values(), keys = cache.k.values(),
                              values = cache.v.values();
    std::vector<double> expected(out.size(), 0), expected_lse(lse.size(), -kInf);
    const int dim = problem.head_dim;
    for (int b = 0; b < problem.batch; ++b) {
      for (int row = cu_q[b]; row < cu_q[b + 1]; ++row) {
        const std::int64_t position = cache.lengths[b] - (cu_q[b + 1] - row);
        const std::int64_t first = std::max<std::int64_t>(position - problem.window_left, 0);
        const std::int64_t last =
            std::min<std::int64_t>(position + problem.window_right, cache.lengths[b] - 1);
        for (int head = 0; head < problem.heads && first <= last; ++head) {
          const int kv_head = head / (problem.heads / problem.kv_heads);
          const int at = q.index(0, row, head);
          double sum = 0;
          for (std::int64_t j = first; j <= last; ++j) {
            const int key = cache.index(b, static_cast<int>(j), kv_head);
            const double dot =
                std::inner_product(&queries[at], &queries[at] + dim, &keys[key], 0.0);
            const double weight = std::exp(dot * problem.scale * cache.k_scales[kv_head]);
            sum += weight;
            for (int d = 0; d < dim; ++d) expected[at + d] += weight * values[key + d];
          }
          for (int d = 0; d < dim; ++d) expected[at + d] *= cache.v_scales[kv_head] / sum;
          expected_lse[lse.index(0, row, head)] = std::log(sum);
        }
      }
    }
    for (const bool invariant : {false, true}) {
      batch_invariant = invariant;
      out.fill(kNaN);
      lse.fill(kNaN);
      run();
      EXPECT_TRUE(is_close(out, expected)) << "batch_invariant " << invariant;
      EXPECT_TRUE(is_close(lse, expected_lse, 1)) << "batch_invariant " << invariant;
    }
  }

  Cache& cache;
  std::vector<int> cu_q;
  Array q, out, lse;
  AttentionProblem problem;
  bool batch_invariant = false;
};

inline constexpr std::array kCacheDtypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                         DType::kFloat8E4M3};

}  // namespace fulmen::kernels::cpu::test
