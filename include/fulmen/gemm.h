// GEMMs with a fused epilogue.
//
//   a or x       b or weight    out
//   fp32         fp32           any float
//   fp16, bf16   a's dtype      any float
//   e4m3         e4m3           any float
//   int8         int8           any float; or int32, exact, with no epilogue
//   any float    e4m3 or int8   any float
//   any float    4 bits         any float; not for `gemm`
//
// "Any float" is fp32, fp16 or bf16, and holds for a bias, `c` and a residual too. Sums are fp32 or
// int32, and the result is rounded once. Every tensor may have any strides.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "fulmen/backend.h"
#include "fulmen/error.h"
#include "fulmen/tensor.h"
#include "fulmen/weight.h"

namespace fulmen {

/// kSwiglu gives silu(column j) * (column N / 2 + j), and kGeglu the same with gelu_tanh.
enum class Activation : std::uint8_t { kNone, kGelu, kGeluTanh, kSilu, kSwiglu, kGeglu };

/// Whether the result has N / 2 columns.
constexpr bool is_gated(Activation activation) { return activation >= Activation::kSwiglu; }

/// From "gelu", "gelu_tanh", "silu", "swiglu" or "geglu". Throws for any other name.
Activation activation_named(std::string_view name);

/// Multiplies the stored values of an 8-bit operand: a number, or an fp32 tensor.
///
///   one scale for            of a [M, K]          of b [K, N]
///   the tensor               one element          one element
///   a row or column          [M] or [M, 1]        [N] or [1, N]
///   128 along K of one       [M, K / 128]         [K / 128, N]
///   a block of 128 x 128     [M / 128, K / 128]   [K / 128, N / 128]
///
/// Divisions round up. A scale with two dimensions may have the batch before them.
using GemmScale = std::variant<std::monostate, float, TensorView>;

struct GemmOptions {
  /// Broadcasts to the shape of `out`, and may be the same view. Not read when beta is 0.
  std::optional<TensorView> c;
  float alpha = 1.0F;
  float beta = 0.0F;
  /// [N].
  std::optional<TensorView> bias;
  Activation activation = Activation::kNone;
  GemmScale a_scale;
  GemmScale b_scale;
  /// Lets a GPU round fp32 operands to TF32, which its tensor cores take.
  bool allow_tf32 = false;
  /// A row's bits don't depend on the other rows of `a`, or on how many there are.
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;
};

/// Writes activation(alpha * a b + bias) + beta * c to `out`.
///
/// `a` is [M, K] or [B, M, K], and `b` is [K, N] or [B, K, N]; a batch of 1 is broadcast. `out` is
/// [M, N], or [B, M, N] if either has a batch, and shares no memory with them.
void gemm(const TensorView& a, const TensorView& b, const TensorView& out,
          const GemmOptions& options = {}, const Context& context = {});

struct LinearOptions {
  /// [N].
  std::optional<TensorView> bias;
  Activation activation = Activation::kNone;
  /// Broadcasts to the shape of `out`, and may be the same view.
  std::optional<TensorView> residual;
  /// As in GemmOptions.
  bool allow_tf32 = false;
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;
};

/// Writes activation(x weight^T + bias) + residual to `out`.
///
/// `x` is [M, K] or [B, M, K], and `out` has N in the place of K. `weight` is [N, K] and is never
/// copied; one stored as [K, N] is passed with its axes swapped.
void linear(const TensorView& x, const Weight& weight, const TensorView& out,
            const LinearOptions& options = {}, const Context& context = {});
inline void linear(const TensorView& x, const TensorView& weight, const TensorView& out,
                   const LinearOptions& options = {}, const Context& context = {}) {
  linear(x, Weight{weight}, out, options, context);
}

}  // namespace fulmen
