// The contract of the small kernels that only drafters need.
//
// The operations have checked every shape and dtype, and no result is empty. Matrices have any
// strides.
#pragma once

#include <cmath>

#include "kernels/params/attention.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels {

FULMEN_HOST_DEVICE float& float_at(const Matrix& matrix, int row, int column) {
  return static_cast<float*>(matrix.data)[matrix.offset(0, row, column)];
}

/// Logits over some tokens, as logits over all. Both matrices are fp32.
struct SpreadParams {
  int rows = 0;
  int known = 0;   ///< The columns of `logits`. With none, all of `out` is -inf.
  int tokens = 0;  ///< Those of `out`.
  Matrix logits;
  IndexList columns;
  Matrix out;

  FULMEN_HOST_DEVICE void write(int row, int token) const {
    const int column = known > 0 ? columns[token] : -1;
    float_at(out, row, token) =
        column >= 0 && column < known ? float_at(logits, row, column) : -INFINITY;
  }
};

/// Makes rough logits exact where they matter. Tokens fall into classes by their id modulo
/// kClasses, and the best of each class gets the product of its row of the weight with the state.
struct RescoreParams {
  static constexpr int kClasses = 256;

  int rows = 0;
  int tokens = 0;
  int columns = 0;
  /// These two have one dtype, and dense rows that are whole, aligned chunks of 16 bytes.
  Matrix states, weight;
  Matrix logits;  ///< fp32
};

/// A causal depthwise convolution along each block of rows, whose weights differ from row to row.
/// The matrices have any float dtype.
struct BlockConvParams {
  int rows = 0;
  int columns = 0;
  int block = 0;
  int taps = 0;
  int groups = 0;  ///< Runs of columns that share a change.
  Matrix x;
  Matrix weights;  ///< [taps, columns]. The first tap is the row's own.
  Matrix changes;  ///< [rows, taps * groups], which are added to the weights.
  Matrix out;

  /// `read(matrix, row, column)` gives an element in fp32.
  template <typename Read>
  [[nodiscard]] FULMEN_HOST_DEVICE float result(int row, int column, const Read& read) const {
    const int group = column / (columns / groups);
    float sum = 0;
    for (int tap = 0; tap < taps && tap <= row % block; ++tap) {
      const float weight = read(weights, tap, column) + read(changes, row, tap * groups + group);
      sum += weight * read(x, row - tap, column);
    }
    return sum;
  }
};

/// A GPU gives each a warp.
inline constexpr int kMostCandidates = 32;

/// Goes through each sequence's slots in order. A candidate's score grows by the sum of
/// context * predecessors[the token before] * successors[the candidate], and the best is the token
/// before the next slot. Each slot is a row.
struct PathParams {
  int sequences = 0;
  int slots = 0;
  int candidates = 0;
  int rank = 0;
  int vocabulary = 0;
  IndexList anchors;                ///< The token before each sequence's first slot.
  Matrix tokens;                    ///< int32 [rows, candidates]
  Matrix scores;                    ///< fp32, the same.
  Matrix context;                   ///< fp32 [rows, rank]
  Matrix predecessors, successors;  ///< [vocabulary, rank], in any float dtype.
  Matrix out;                       ///< fp32 [rows, vocabulary]. Only the candidates' are written.

  /// These are tokens, whatever the lists hold.
  [[nodiscard]] FULMEN_HOST_DEVICE int anchor(int sequence) const {
    return clamped(anchors[sequence], 0, vocabulary - 1);
  }
  [[nodiscard]] FULMEN_HOST_DEVICE int token(int row, int candidate) const {
    return clamped<int>(
        static_cast<const std::int32_t*>(tokens.data)[tokens.offset(0, row, candidate)], 0,
        vocabulary - 1);
  }
  /// Among equals, the first.
  [[nodiscard]] FULMEN_HOST_DEVICE int best_token(int row, const float* sums) const {
    int best = 0;
    for (int candidate = 1; candidate < candidates; ++candidate) {
      if (sums[candidate] > sums[best]) best = candidate;
    }
    return token(row, best);
  }
};

}  // namespace fulmen::kernels
