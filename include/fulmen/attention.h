// Exact attention, its gradients, and the merge of partial results.
//
// Shapes: q is [B, Sq, H, D] and k and v are [B, Sk, Hk, D], where Hk divides H. With cu_seqlens
// they are [T, H, D] and [Tk, Hk, D]. The LSE is fp32, natural log, [B, H, Sq] or [H, T].
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "fulmen/backend.h"
#include "fulmen/error.h"
#include "fulmen/tensor.h"

namespace fulmen {

/// The query at position p sees keys p - left to p + right. An empty bound is no bound.
struct Window {
  std::optional<std::int64_t> left;
  std::optional<std::int64_t> right;
};

struct AttentionOptions {
  /// The query at position p sees keys up to p.
  bool causal = false;
  /// Multiplies q.k; 1/sqrt(D) by default.
  std::optional<float> scale;
  Window window;
  /// Where each packed sequence starts: int32 [B + 1]. Give both or neither.
  std::optional<TensorView> cu_seqlens_q;
  std::optional<TensorView> cu_seqlens_k;
  /// Query i stands at position i + q_offset: one number, or int32 [B]. Sk - Sq by default.
  std::variant<std::monostate, std::int64_t, TensorView> q_offset;
  /// The backward pass gives the same bits on every run. The forward pass always does.
  bool deterministic = false;
  Backend backend = Backend::kAuto;
};

/// Writes softmax(scale * q k^T) v to `out`, which has q's shape and either q's dtype or fp32.
/// A row that sees no key gets 0, and an LSE of -inf.
void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const std::optional<TensorView>& lse = std::nullopt,
               const AttentionOptions& options = {}, const Context& context = {});

/// An attention result, or the gradient of one.
struct AttentionResult {
  TensorView out;
  TensorView lse;
};

/// Each has its input's shape, and either its dtype or fp32.
struct AttentionGradients {
  TensorView dq;
  TensorView dk;
  TensorView dv;
};

/// Writes the gradients of q, k and v. `result` may have been merged over more keys than k holds,
/// as in ring attention: dq is then these keys' share. `dout` and `result.out` have q's dtype or
/// fp32.
void attention_backward(const TensorView& dout, const std::optional<TensorView>& dlse,
                        const TensorView& q, const TensorView& k, const TensorView& v,
                        const AttentionResult& result, const AttentionGradients& gradients,
                        const AttentionOptions& options = {}, const Context& context = {});

/// Combines attention over two disjoint sets of keys into attention over both. The three outputs
/// may have different float dtypes, and `merged` may be the same memory as `a` or `b`.
void merge_attention(const AttentionResult& a, const AttentionResult& b,
                     const AttentionResult& merged, const Context& context = {});

/// Writes the gradients `da` and `db` of merge_attention's inputs.
void merge_attention_backward(const TensorView& dout, const std::optional<TensorView>& dlse,
                              const AttentionResult& a, const AttentionResult& b,
                              const AttentionResult& da, const AttentionResult& db,
                              const Context& context = {});

}  // namespace fulmen
