// Linear attention by the gated delta rule, and the short convolution that models put before it.
//
// Tensors have a batch axis, or with `cu_seqlens` hold their sequences end to end and have none.
// Offsets and slots stay on the device, so a captured graph follows their values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "fulmen/backend.h"
#include "fulmen/tensor.h"

namespace fulmen {

/// What each sequence carries from one call to the next. The first axis counts the sequences, or
/// with slots the rows of a pool.
///
/// Both may be one pool, if no sequence writes a row that another reads or writes.
struct RecurrentStates {
  /// Without it, sequences start from zeros.
  std::optional<TensorView> initial = std::nullopt;
  /// An empty sequence's final state is its initial one.
  std::optional<TensorView> final = std::nullopt;
  /// int32 [sequences]. With a slot outside the pool, such as -1, a sequence starts from zeros, or
  /// writes no state.
  std::optional<TensorView> initial_slots = std::nullopt;
  std::optional<TensorView> final_slots = std::nullopt;
};

/// Any strides. q, k and v share a float dtype; g and beta have any.
struct DeltaRuleInputs {
  /// [B, S, Hk, D], with D up to 256. Head h reads key head h / (H / Hk).
  TensorView q, k;
  /// [B, S, H, Dv].
  TensorView v;
  /// [B, S, H]: the log of the state's decay, which is at most 0, and the strength of the write.
  TensorView g, beta;
};

/// Has the kernel apply Gated DeltaNet's activations, to g and beta as their projections give them:
/// -exp(log_rate) softplus(g + bias), and sigmoid(beta). Both are contiguous fp32 [H].
struct DeltaRuleGates {
  TensorView log_rate;  ///< A checkpoint's A_log.
  TensorView bias;      ///< Its dt_bias.
};

struct DeltaRuleOptions {
  /// Of q. The default is 1 / sqrt(D).
  std::optional<float> scale = std::nullopt;
  /// First divides each vector of q and k by sqrt(its sum of squares + 1e-6).
  bool normalize_qk = false;
  /// For the forward pass only.
  std::optional<DeltaRuleGates> gates = std::nullopt;
  /// int32 [sequences + 1]. Rows outside every sequence get zeros.
  std::optional<TensorView> cu_seqlens = std::nullopt;
  /// Runs token by token, so that a sequence's bits depend neither on the others nor on how it is
  /// cut into calls. On a GPU that is slower for long sequences.
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;
};

/// For each token of a sequence and each head, on a state S of [D, Dv]:
///
///   S = exp(g) S;   S += beta k (v - S^T k)^T;   out = scale S^T q
///
/// `out` is like v. States are fp32 [sequences or slots, H, D, Dv], with any strides.
void gated_delta_rule(const DeltaRuleInputs& inputs, const TensorView& out,
                      const RecurrentStates& states = {}, const DeltaRuleOptions& options = {},
                      const Context& context = {});

/// The most bytes that it asks of `Context::workspace`, for that many tokens in all.
std::size_t gated_delta_rule_workspace(std::int64_t tokens, std::int64_t sequences, int heads);

/// States are fp32 [sequences, H, D, Dv], and each is optional.
struct DeltaRuleBackwardStates {
  std::optional<TensorView> initial = std::nullopt;
  std::optional<TensorView> dfinal = std::nullopt;
  std::optional<TensorView> dinitial = std::nullopt;  ///< Written.
};

/// Writes each input's gradient, with the input's shape and dtype. The same call gives the same
/// bits every time.
void gated_delta_rule_backward(const DeltaRuleInputs& inputs, const TensorView& dout,
                               const DeltaRuleInputs& gradients,
                               const DeltaRuleBackwardStates& states = {},
                               const DeltaRuleOptions& options = {}, const Context& context = {});

/// out[t, c] = silu(sum over j of weight[c, j] x[t - (W - 1) + j, c]), summed in fp32.
///
/// `x` and `out` are [B, S, C], or [T, C] with `cu_seqlens`, and share a float dtype but no memory.
/// `weight` is [C, W] in any, with W from 2 to 4. A state is a sequence's last W - 1 rows of x:
/// [sequences or slots, W - 1, C] in x's dtype. It is always batch-invariant.
void causal_conv_silu(const TensorView& x, const TensorView& weight, const TensorView& out,
                      const RecurrentStates& states = {},
                      const std::optional<TensorView>& cu_seqlens = std::nullopt,
                      const Context& context = {});

}  // namespace fulmen
