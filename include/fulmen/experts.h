// GEMMs in which each group of rows has a weight of its own, and a layer of experts made of
// them.
//
// Group sizes and routes stay on the device, so a captured graph follows their values.
#pragma once

#include <optional>

#include "fulmen/backend.h"
#include "fulmen/gemm.h"
#include "fulmen/tensor.h"
#include "fulmen/weight.h"

namespace fulmen {

struct GroupedGemmOptions {
  /// [E, N].
  std::optional<TensorView> bias;
  Activation activation = Activation::kNone;
  /// As in GemmOptions.
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;
};

/// Writes activation(a b[e] + bias[e]) to the rows of group e.
///
/// `a` is [T, K] in any float dtype, `b` is [E, K, N], and `out` is [T, N]. `group_ends` is int32
/// [E] and non-decreasing: group e has the rows from the end before it to its own. Rows past the
/// last end get zeros.
void grouped_gemm(const TensorView& a, const TensorView& b, const TensorView& group_ends,
                  const TensorView& out, const GroupedGemmOptions& options = {},
                  const Context& context = {});

/// The same for a weight, which is [E, N, K] and may be quantised.
void grouped_gemm(const TensorView& a, const Weight& b, const TensorView& group_ends,
                  const TensorView& out, const GroupedGemmOptions& options = {},
                  const Context& context = {});

/// Writes a[rows of e]^T b[rows of e] to out[e], which is the gradient of a grouped GEMM's weight.
///
/// `a` is [T, M] and `b` is [T, N], of one float dtype, and `out` is [E, M, N] in any. An empty
/// group gets zeros. Rows outside a group never reach it, even if they hold NaN.
void grouped_outer_product(const TensorView& a, const TensorView& b, const TensorView& group_ends,
                           const TensorView& out, Backend backend = Backend::kAuto,
                           const Context& context = {});

/// Routing as in DeepSeek-V3: an expert's weight is the sigmoid of its logit, times `scale`.
struct SigmoidRouting {
  /// Contiguous fp32 [E]. It is added to the sigmoids for choosing, and not for weighing.
  std::optional<TensorView> bias = std::nullopt;
  /// The experts form up to 32 equal groups, of which only those whose two best score most are
  /// open.
  int groups = 1;
  int top_groups = 1;
  float scale = 1.0F;
};

struct ExpertsOptions {
  /// The experts for each token: 1 to 32. Of equal logits, the lower expert wins.
  int top_k = 1;
  /// Takes the softmax over the chosen experts. Without it, it is over all of them.
  bool renormalize = true;
  /// [E, 2 I] and [E, C].
  std::optional<TensorView> up_bias = std::nullopt;
  std::optional<TensorView> down_bias = std::nullopt;
  /// SwiGLU is g sigmoid(gate_slope g) (u + up_offset), where g is first cut off above
  /// `swiglu_limit` and u on both sides. gpt-oss has 1.702, 1 and 7.
  float gate_slope = 1.0F;
  float up_offset = 0.0F;
  std::optional<float> swiglu_limit = std::nullopt;
  /// A token's bits don't depend on the other tokens.
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;
  /// In the place of the softmax. `renormalize` then divides the chosen sigmoids by their sum.
  std::optional<SigmoidRouting> sigmoid = std::nullopt;
  /// Contiguous fp32 [E]. It multiplies each expert's weight, once those are normalised.
  std::optional<TensorView> expert_scales = std::nullopt;
  /// Or kGeglu.
  Activation activation = Activation::kSwiglu;
  /// Rounds each row that meets an FP8 weight to FP8 too, with a scale of its own, if that weight's
  /// rows are aligned multiples of 16 bytes. Hopper then uses its FP8 tensor cores.
  bool fp8_activations = false;
  /// With that, x as `quantize` rounds it, if that is at hand. It saves a launch with few tokens.
  std::optional<Weight> fp8_x = std::nullopt;
};

/// Sends each token through the SwiGLU MLPs of its `top_k` experts, and writes their weighted sum.
///
/// `x` and `out` are [T, C], and `router_logits` is [T, E], for up to 4,096 experts. `up` is
/// [E, 2 I, C], with each gate's rows first, and `down` is [E, C, I]. Both GEMMs are rounded to
/// x's dtype.
void mixture_of_experts(const TensorView& x, const TensorView& router_logits, const Weight& up,
                        const Weight& down, const TensorView& out, const ExpertsOptions& options,
                        const Context& context = {});

}  // namespace fulmen
