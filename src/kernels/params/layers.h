// The contract of the kernels that run between a model's products and its attention.
//
// The operations have checked every shape and dtype, and no result is empty. Matrices have any
// float dtype and any strides.
#pragma once

#include <cmath>

#include "kernels/params/attention.h"
#include "kernels/params/gemm.h"
#include "kernels/sequence.h"

namespace fulmen::kernels {

/// Rows of `table`, by number. Absent when `table` is.
struct Lookup {
  Matrix table;
  int table_rows = 0;
  IndexList ids;
  /// If there are any, the id -1 - j stands for forwarded[j].
  IndexList forwarded;
  int forwarded_count = 0;
  /// The rows that `table` holds, of all `table_rows`. The others read as zeros.
  Range held{0, table_rows};

  /// Among all the rows, whatever the lists hold.
  [[nodiscard]] FULMEN_HOST_DEVICE int row(int i) const {
    const int id = ids[i];
    return clamped(is_forwarded(id) ? forwarded[-1 - id] : id, 0, table_rows - 1);
  }
  /// The same in `table`, or -1.
  [[nodiscard]] FULMEN_HOST_DEVICE int held_row(int i) const {
    const int wanted = row(i);
    return wanted >= held.begin && wanted < held.end ? wanted - held.begin : -1;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE bool is_forwarded(int id) const {
    return id < 0 && id >= -forwarded_count;
  }
};

/// Row i of `out` is the sum of both lookups' rows i, the tokens' times `scale`.
struct EmbeddingParams {
  int rows = 0;
  int columns = 0;
  Lookup tokens;
  Lookup positions;  ///< Optional.
  Matrix out;
  float scale = 1;
};

/// A result once more, as QuantizeParams rounds it.
struct Fp8Rows {
  Matrix values;
  float* scales = nullptr;

  [[nodiscard]] FULMEN_HOST_DEVICE bool is_given() const { return scales != nullptr; }
};

/// x = (x + addend_scale * addend) * sum_scale, and then out = normalised(x) * weight + bias, along
/// each row in fp32. The sum is normalised before it is rounded to x's dtype.
struct NormParams {
  int batch = 1;
  int rows = 0;
  int columns = 0;
  Matrix x;
  Matrix addend;          ///< Optional. Without it x is only read.
  Matrix weight;          ///< One row, or one for each of x. Without it out = x.
  Matrix bias;            ///< Optional.
  bool centered = false;  ///< LayerNorm subtracts the mean, and RMSNorm doesn't.
  float epsilon = 0;
  Matrix out;  ///< May be the same memory as x.
  float addend_scale = 1;
  float sum_scale = 1;  ///< 1 without an addend.
  /// Optional: one row, of an RMSNorm that the addend goes through first.
  Matrix addend_weight = {};
  float addend_epsilon = 0;
  Fp8Rows fp8 = {};  ///< Optional, where the backend takes it.
};

/// What is taken of a gate before it multiplies.
enum class GateFunction : std::uint8_t { kIdentity, kSigmoid, kSilu };

/// out = softcap tanh(factor_of(row) gate x / softcap) + addend, in fp32. All may be the same
/// memory.
struct ScaleRowsParams {
  int rows = 0;
  int columns = 0;
  Matrix x;
  Matrix gates;   ///< Optional.
  Matrix addend;  ///< Optional.
  Matrix out;
  GateFunction gate_function = GateFunction::kIdentity;
  float factor = 1;
  float softcap = 0;  ///< 0 is none.
  /// Optional: a further factor for each row, by its id.
  const float* row_factors = nullptr;
  int row_factor_count = 0;
  IndexList row_ids = {};

  [[nodiscard]] FULMEN_HOST_DEVICE float factor_of(int row) const {
    if (row_factors == nullptr) return factor;
    return factor * row_factors[clamped(row_ids[row], 0, row_factor_count - 1)];
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float gated(float value, float gate) const {
    if (gate_function != GateFunction::kIdentity) {
      gate = (gate_function == GateFunction::kSilu ? gate : 1) / (1 + expf(-gate));
    }
    return value * gate;
  }
  /// All but the addend, for x times its row's factor.
  [[nodiscard]] FULMEN_HOST_DEVICE float apply(float value, float gate) const {
    if (gates.data != nullptr) value = gated(value, gate);
    return softcap > 0 ? softcap * tanhf(value / softcap) : value;
  }
};

/// In place and in one launch: an RMSNorm of each head, rounded to x's dtype, and then the gates.
struct GateHeadsParams {
  ScaleRowsParams gating;  ///< With only x and gates.
  int head_dim = 0;
  Matrix weight;  ///< Optional: one row, for all the heads.
  float epsilon = 0;
  Fp8Rows fp8;  ///< Optional.
};

/// RoPE in place, with the pairs (i, i + pairs), for queries whose keys are in the cache already.
struct RotateParams {
  int tokens = 0;
  int heads = 0;
  int pairs = 0;
  Matrix x;         ///< [tokens, heads, at least 2 pairs]
  Matrix cos, sin;  ///< [positions, pairs]
  int positions = 0;
  IndexList token_positions;

  [[nodiscard]] FULMEN_HOST_DEVICE int position_of(int token) const {
    return clamped(token_positions[token], 0, positions - 1);
  }
};

/// Rounds to nearest even. Equal dtypes, int32 among them, keep their bits.
struct CopyParams {
  int rows = 0;
  int columns = 0;
  Matrix from;
  Matrix to;
};

}  // namespace fulmen::kernels
