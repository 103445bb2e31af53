// Attention over a paged key/value cache, and the append that fills the cache.
//
// Tokens are [B, S, heads, D], or [T, heads, D] with cu_seqlens. A sequence's S new tokens are its
// last: token i stands at position lengths[b] - S + i.
//
// Keys are at most 576 wide. Values may have a head dim of their own, up to 512, which the output
// then has too. docs/gpus.md says which GPUs take what.
#pragma once

#include <optional>
#include <variant>

#include "fulmen/attention.h"
#include "fulmen/backend.h"
#include "fulmen/error.h"
#include "fulmen/tensor.h"

namespace fulmen {

/// Position p of sequence b lies in slot p % page_size of page page_table[b, p / page_size]. Slots
/// and table entries past a sequence's length, or behind the windows of all its queries, may hold
/// anything. The pools are never copied.
struct PagedCache {
  /// [pages, page_size, Hk, D], both of the tokens' dtype or both e4m3.
  TensorView k_pages;
  TensorView v_pages;
  /// int32 [B, max_pages].
  TensorView page_table;
  /// int32 [B]. Counts the new tokens too.
  TensorView lengths;
};

/// Multiplies the stored values: a positive number, or an fp32 tensor of one element or [Hk].
using CacheScale = std::variant<float, TensorView>;

struct PagedAttentionOptions {
  /// The query at position p sees keys up to p.
  bool causal = true;
  /// Multiplies q.k; 1/sqrt(D) by default.
  std::optional<float> scale;
  Window window;
  /// Where each packed sequence's queries start: int32 [B + 1].
  std::optional<TensorView> cu_seqlens_q;
  CacheScale k_scale = 1.0F;
  CacheScale v_scale = 1.0F;
  /// A token's bits depend only on its query, its position and the keys and values that it sees:
  /// not on the rest of the batch, the pages' size and places, or how its prompt was chunked.
  bool batch_invariant = false;
  Backend backend = Backend::kAuto;
  /// As in AttentionOptions.
  std::optional<float> softcap = std::nullopt;
  std::optional<TensorView> alibi_slopes = std::nullopt;
  std::optional<TensorView> sinks = std::nullopt;
};

/// Writes softmax(scale * q k^T) v to `out`, which has q's shape and either q's dtype or fp32. The
/// LSE is [B, H, Sq] or [H, T]. A row that sees no key gets 0, and an LSE of -inf.
void paged_attention(const TensorView& q, const PagedCache& cache, const TensorView& out,
                     const std::optional<TensorView>& lse = std::nullopt,
                     const PagedAttentionOptions& options = {}, const Context& context = {});

struct AppendOptions {
  /// Where each packed sequence's new tokens start: int32 [B + 1].
  std::optional<TensorView> cu_seqlens;
  /// The rotary embedding, [positions, rotary_dim / 2] in any float dtype. Give both or neither.
  /// Dims from rotary_dim on are left as they are.
  std::optional<TensorView> cos;
  std::optional<TensorView> sin;
  /// Pairs dims (2i, 2i + 1), and not (i, i + rotary_dim / 2).
  bool interleaved = false;
  /// Queries of the same tokens, with k's dtype, and where they go once rotated. Give both or
  /// neither. `q_out` has q's shape and dtype, and may be the same memory. Without a rotary
  /// embedding it gets a copy, and in rows outside all packed sequences 0.
  std::optional<TensorView> q;
  std::optional<TensorView> q_out;
  CacheScale k_scale = 1.0F;
  CacheScale v_scale = 1.0F;
  Backend backend = Backend::kAuto;
};

/// Rotates k at each token's position, divides k and v by their scales, and writes them to their
/// pages. An e4m3 cache saturates at 448. On the CPU, an error leaves the cache as it was.
void append_kv(const TensorView& k, const TensorView& v, const PagedCache& cache,
               const AppendOptions& options = {}, const Context& context = {});

}  // namespace fulmen
