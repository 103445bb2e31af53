// The contract of the gated delta rule's kernels, and of the causal convolution's.
//
// The operations have checked every shape and dtype. Offsets and slots may hold anything: kernels
// read them through Sequences and StatePool, which keep them in bounds.
#pragma once

#include <cmath>

#include "kernels/params/attention.h"
#include "kernels/sequence.h"

namespace fulmen::kernels {

inline constexpr int kMaxDeltaKeyDim = 256;
inline constexpr int kMaxDeltaValueDim = 512;
inline constexpr int kMaxConvWidth = 4;
/// Added to a sum of squares before q or k is divided by its root.
inline constexpr float kQkNormEpsilon = 1e-6F;

/// Rows of one entry of the tensors' batch axis.
struct Span {
  int batch = 0;
  Range rows;
};

struct Sequences {
  int count = 0;
  int rows = 0;  ///< Of each sequence, or of all when packed.
  IndexList offsets;

  [[nodiscard]] FULMEN_HOST_DEVICE bool packed() const { return offsets.data != nullptr; }
  /// How many indices `at` takes. Those from `count` on are the spare rows, which get zeros.
  [[nodiscard]] FULMEN_HOST_DEVICE int spans() const { return count + (packed() ? 2 : 0); }
  /// The size of the tensors' batch axis.
  [[nodiscard]] FULMEN_HOST_DEVICE int batch() const { return packed() ? 1 : count; }

  [[nodiscard]] FULMEN_HOST_DEVICE Span at(int index) const {
    if (!packed()) return {index, {0, rows}};
    return {0, packed_rows(offsets, count, rows, index)};
  }
};

/// States, with the slot as the tensor's batch. Absent when `size` is 0.
struct StatePool {
  HeadTensor tensor;
  int size = 0;
  IndexList slots;

  /// Or -1, if the sequence has none.
  [[nodiscard]] FULMEN_HOST_DEVICE int slot_of(int sequence) const {
    const int slot = slots.data != nullptr ? slots[sequence] : sequence;
    return slot >= 0 && slot < size ? slot : -1;
  }
};

/// g and beta have a dim of 1.
struct DeltaTensors {
  HeadTensor q, k, v, g, beta;
};

struct DeltaGate {
  float log_decay = 0;
  float beta = 0;
};

struct DeltaProblem {
  Sequences sequences;
  int heads = 0;
  int key_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  float scale = 1;
  bool normalize_qk = false;
  bool batch_invariant = false;
  /// Both or neither: see DeltaRuleGates.
  const float* log_rates = nullptr;
  const float* gate_biases = nullptr;
  DeltaTensors inputs;
  StatePool initial;  ///< [slot, head, key dim, value dim]

  [[nodiscard]] FULMEN_HOST_DEVICE int group() const { return heads / key_heads; }

  /// From a token's elements of g and beta.
  [[nodiscard]] FULMEN_HOST_DEVICE DeltaGate gate(float g, float beta, int head) const {
    if (log_rates == nullptr) return {g, beta};
    const float x = g + gate_biases[head];
    const float softplus = x > 20 ? x : log1pf(expf(x));
    return {-expf(log_rates[head]) * softplus, 1 / (1 + expf(-beta))};
  }

  /// What a vector of q or k with this sum of squares is multiplied by.
  [[nodiscard]] FULMEN_HOST_DEVICE float inverse_norm(float squares) const {
    return normalize_qk ? 1 / sqrtf(squares + kQkNormEpsilon) : 1;
  }
};

struct DeltaForwardParams {
  DeltaProblem problem;
  HeadTensor out;
  StatePool final;
  void* workspace = nullptr;
};

struct DeltaBackwardParams {
  DeltaProblem problem;
  HeadTensor dout;
  StatePool dfinal;
  DeltaTensors gradients;
  StatePool dinitial;
  void* workspace = nullptr;
};

/// All tensors have one head, and the channels as its dim. The rows of `weight` are its taps.
struct CausalConvParams {
  Sequences sequences;
  int channels = 0;
  int width = 0;
  HeadTensor x, weight, out;
  StatePool initial, final;
};

}  // namespace fulmen::kernels
