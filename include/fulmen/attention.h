// Exact attention, its gradients, and the merge of partial results.
//
// Shapes: q is [B, Sq, H, D] and k and v are [B, Sk, Hk, D], where Hk divides H. With cu_seqlens
// they are [T, H, D] and [Tk, Hk, D]. The LSE is fp32, natural log, [B, H, Sq] or [H, T].
//
// D is at most 512, and v, and so the output, may have a head dim of its own. e4m3 inputs give
// bfloat16 and have no gradients. docs/gpus.md says which GPUs take what.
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

/// Says of whole blocks of scores what a mask would say of each.
struct BlockMask {
  enum State : std::int8_t { kHidden, kPartial, kFull };

  /// int8 States that broadcast to [B, H, ceil(Sq / queries), ceil(Sk / keys)]. A partial block is
  /// read from `bits` or from the dense mask. With neither, it is full.
  TensorView states;
  std::int64_t queries = 128;
  std::int64_t keys = 128;
  /// int32, of the shape of `states`: each partial block's index in `bits`. Give both or neither.
  std::optional<TensorView> slots = std::nullopt;
  /// Contiguous int32 [blocks, queries, ceil(keys / 32)]. Key j is bit j % 32 of word j / 32.
  std::optional<TensorView> bits = std::nullopt;
};

/// Drops weights after the softmax. The same seed and offset drop the same ones, so the backward
/// pass must get those of the forward pass.
struct Dropout {
  /// From 0 to 1.
  double probability = 0;
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;
  /// Replaces both, and is read when the kernel runs: int32 [4] on the tensors' device, the seed
  /// and then the offset, low words first.
  std::optional<TensorView> state = std::nullopt;
};

/// Multiplies the stored values: a positive number, or an fp32 tensor that broadcasts to
/// [B, the input's heads].
using InputScale = std::variant<float, TensorView>;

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

  /// These change a score, scale * q.k, in the order in which they stand. This one is positive,
  /// and turns s into softcap * tanh(s / softcap).
  std::optional<float> softcap = std::nullopt;
  /// Added. Any float dtype; broadcasts to [B, H, Sq, Sk]. Not with cu_seqlens.
  std::optional<TensorView> bias = std::nullopt;
  /// Subtracts slope * |p - j| for key j. Any float dtype; broadcasts to [B, H].
  std::optional<TensorView> alibi_slopes = std::nullopt;
  /// False hides a key. Bool; broadcasts to [B, H, Sq, Sk]. With cu_seqlens both masks are over the
  /// packed rows, as if B were 1, Sq were T and Sk were Tk.
  std::optional<TensorView> mask = std::nullopt;
  std::optional<BlockMask> block_mask = std::nullopt;

  /// A logit that joins the softmax's denominator, and so the LSE. Any float dtype, [H].
  std::optional<TensorView> sinks = std::nullopt;
  Dropout dropout = {};
  InputScale q_scale = 1.0F;
  InputScale k_scale = 1.0F;
  InputScale v_scale = 1.0F;
};

/// Writes softmax(scale * q k^T) v to `out`, which has q's shape and either q's dtype or fp32.
/// A row that sees no key gets 0, and an LSE of -inf, or its sink.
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
  std::optional<TensorView> dbias = std::nullopt;
  std::optional<TensorView> dsinks = std::nullopt;
};

/// Writes the gradients. `result` may have been merged over more keys than k holds, as in ring
/// attention: dq is then these keys' share. `dout` and `result.out` have q's dtype or fp32.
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
