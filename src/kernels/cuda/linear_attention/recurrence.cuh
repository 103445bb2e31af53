// A step of the gated delta rule in fp32, for the kernels that go token by token.
//
// The columns of a state never meet. A warp keeps 16 of them in registers: each quad of lanes has
// some of the rows, so a sum over the rows takes three shuffles. A block stages a few tokens at a
// time in shared memory.
#pragma once

#include "kernels/cuda/linear_attention/tokens.cuh"

namespace fulmen::kernels::cuda::recurrent {

inline constexpr int kThreads = 128;
inline constexpr int kColumns = 64;
inline constexpr int kStagedTokens = 8;

/// The first of the lane's four columns, among its block's.
FULMEN_DEVICE int lane_column() {
  return static_cast<int>(threadIdx.x) / 32 * 16 + lane_index() % 4 * 4;
}

template <int kDim>
struct Stage {
  alignas(16) float q[kStagedTokens][kDim];
  alignas(16) float k[kStagedTokens][kDim];
  alignas(16) float v[kStagedTokens][kColumns];
  float decay[kStagedTokens];
  float beta[kStagedTokens];

  /// Sixteen threads for each token: eight for q and eight for k. The last token fills the rest.
  FULMEN_DEVICE void fill(const DeltaProblem& problem, Token token, int end, int first_column) {
    const int place = static_cast<int>(threadIdx.x) / 16;
    const int member = static_cast<int>(threadIdx.x) % 16;
    if (token.row + place / 2 * 2 >= end) return;  // Whole warps.
    token.row = min(token.row + place, end - 1);
    const bool has_q = member < 8;
    const HeadTensor& source = has_q ? problem.inputs.q : problem.inputs.k;
    float keys[kDim / 8];
    float values[kColumns / 16];
    with_float_type(source.dtype, [&]<typename T>() {
      const T* key = source.at<T>(token.batch, token.row, token.head / problem.group());
      const T* value = problem.inputs.v.at<T>(token.batch, token.row, token.head);
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        const int d = 8 * i + member % 8;
        const auto element =
            static_cast<float>(key[min(d, problem.key_dim - 1) * source.dim_stride]);
        keys[i] = d < problem.key_dim ? element : 0;
      }
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) {
        const int column = min(first_column + 16 * i + member, problem.value_dim - 1);
        values[i] = static_cast<float>(value[column * problem.inputs.v.dim_stride]);
      }
    });
    const DeltaGate gate = token.gate(problem);
    if (member == 0) decay[place] = expf(gate.log_decay), beta[place] = gate.beta;

    float squares = 0;
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) squares = fmaf(keys[i], keys[i], squares);
    squares = quad_sum(squares);
    squares += __shfl_xor_sync(kWholeWarp, squares, 4);
    const float factor = problem.inverse_norm(squares) * (has_q ? problem.scale : 1);
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i)
      (has_q ? q : k)[place][8 * i + member % 8] = factor * keys[i];
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) v[place][16 * i + member] = values[i];
  }
};

/// A lane's part of a state: four columns, and four rows of every 32.
template <int kDim, bool kInRuns>
class LaneState {
 public:
  FULMEN_DEVICE LaneState(const DeltaProblem& problem, int head, int column)
      : problem_(problem), head_(head), column_(column) {}

  FULMEN_DEVICE void load(const StatePool& pool, int slot) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) values_[i][c] = 0;
    }
    for_each_run(pool, slot, [](float* values, const float* stored) {
      if constexpr (kInRuns) {
        const float4 run = __ldcs(reinterpret_cast<const float4*>(stored));
        values[0] = run.x, values[1] = run.y, values[2] = run.z, values[3] = run.w;
      } else {
        *values = *stored;
      }
    });
  }

  FULMEN_DEVICE void store(const StatePool& pool, int slot) {
    for_each_run(pool, slot, [](const float* values, float* stored) {
      if constexpr (kInRuns) {
        __stcs(reinterpret_cast<float4*>(stored), {values[0], values[1], values[2], values[3]});
      } else {
        *stored = *values;
      }
    });
  }

  /// sums = S^T key, in every lane.
  FULMEN_DEVICE void read(const float* key, float (&sums)[4]) const {
    sums[0] = sums[1] = sums[2] = sums[3] = 0;
    for_each_row(key, [&](int i, float factor) {
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[c] = fmaf(factor, values_[i][c], sums[c]);
    });
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[c] += __shfl_xor_sync(kWholeWarp, sums[c], distance);
    }
  }

  /// S = decay S + key update^T.
  FULMEN_DEVICE void write(float decay, const float* key, const float (&update)[4]) {
    for_each_row(key, [&](int i, float factor) {
#pragma unroll
      for (int c = 0; c < 4; ++c) values_[i][c] = fmaf(factor, update[c], decay * values_[i][c]);
    });
  }

  /// Takes in the stage's token `i`.
  FULMEN_DEVICE void advance(const Stage<kDim>& stage, int i, int own_column) {
    const float decay = stage.decay[i];
    float sums[4];
    read(stage.k[i], sums);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      sums[c] = stage.beta[i] * fmaf(-decay, sums[c], stage.v[i][own_column + c]);
    }
    write(decay, stage.k[i], sums);
  }

 private:
  static constexpr int kRows = kDim / 8;

  static FULMEN_DEVICE int row_of(int i) { return i / 4 * 32 + lane_index() / 4 * 4 + i % 4; }

  template <typename Visit>
  static FULMEN_DEVICE void for_each_row(const float* key, Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(key + row_of(i));
      visit(i, four.x), visit(i + 1, four.y), visit(i + 2, four.z), visit(i + 3, four.w);
    }
  }

  template <typename Visit>
  FULMEN_DEVICE void for_each_run(const StatePool& pool, int slot, Visit visit) {
    if (slot < 0) return;
    const std::int64_t stride = kInRuns ? 1 : pool.tensor.dim_stride;
    float* first = pool.tensor.at<float>(slot, head_, row_of(0)) + column_ * stride;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float* row = first + (i / 4 * 32 + i % 4) * pool.tensor.head_stride;
#pragma unroll
      for (int c = 0; c < 4; c += kInRuns ? 4 : 1) {
        if (row_of(i) < problem_.key_dim && column_ + c < problem_.value_dim) {
          visit(&values_[i][c], row + c * stride);
        }
      }
    }
  }

  const DeltaProblem& problem_;
  int head_, column_;
  float values_[kRows][4];
};

}  // namespace fulmen::kernels::cuda::recurrent
