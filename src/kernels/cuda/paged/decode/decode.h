// The paged kernels for sequences with only a few rows for each key/value head, on any GPU: the
// decode kernel and the short kernel.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/paged/decode/short_split.h"
#include "kernels/cuda/paged/split_kv.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

inline constexpr int kDecodeRows = 8;
inline constexpr int kDecodeWarps = 4;

struct DecodeConfig {
  int head_dim = 0;
  bool fp8 = false;

  [[nodiscard]] constexpr int row_bytes() const { return fp8 ? head_dim : 2 * head_dim; }
  [[nodiscard]] constexpr bool exists() const {
    return head_dim == 64 || head_dim == 128 || head_dim == 256;
  }
  /// Registers then hold a step's keys or its values, but not both, which only the short kernel
  /// can afford.
  [[nodiscard]] constexpr bool is_wide() const { return row_bytes() > 256; }
  /// A warp has 8 KB of keys and values in flight.
  [[nodiscard]] constexpr int step_keys() const { return is_wide() ? 16 : 4096 / row_bytes(); }
  /// A block of keys is a step for each warp.
  [[nodiscard]] constexpr int key_shift() const {
    return std::countr_zero(static_cast<unsigned>(kDecodeWarps * step_keys()));
  }
};

inline DecodeConfig decode_config(const PagedAttentionParams& params) {
  return {params.problem.head_dim, size_of(params.cache.k.dtype) == 1};
}

/// The most rows that a sequence can have for each key/value head.
inline std::int64_t most_rows(const AttentionProblem& problem) {
  return std::int64_t{problem.q_rows} * (problem.heads / problem.kv_heads);
}

/// One of the short kernel's tiles of a sequence's rows. It may have none.
FULMEN_HOST_DEVICE TileRows short_tile(TileRows all, int tile) {
  all.first = tile * kDecodeRows;
  all.count = clamped(all.count - all.first, 0, int{kDecodeRows});
  return all;
}

/// Whether a slot lies at the same 32-bit count of 16-byte chunks in both pools.
inline bool has_aligned_pools(const PagedAttentionParams& params) {
  const HeadTensor& k = params.cache.k;
  const HeadTensor& v = params.cache.v;
  const HeadShape pool = pool_shape(params);
  const std::int64_t last_slot = (pool.batch - 1) * k.batch_stride + (pool.rows - 1) * k.row_stride;
  return has_whole_chunks(k, pool) && has_whole_chunks(v, pool) &&
         k.batch_stride == v.batch_stride && k.row_stride == v.row_stride && k.batch_stride >= 0 &&
         k.row_stride >= 0 && last_slot * size_of(k.dtype) < std::int64_t{16} << 32;
}

/// Whether these kernels can read the call's tensors, and may be used.
inline bool suits_decode_kernels(const PagedAttentionParams& params,
                                 const ScoreModParams& mod_params) {
  const AttentionProblem& problem = params.problem;
  return !params.batch_invariant && decode_config(params).exists() &&
         mod_params.value_dim == problem.head_dim &&
         problem.heads / problem.kv_heads <= kDecodeRows &&
         has_whole_chunks(params.q, query_shape(problem)) && has_aligned_pools(params);
}

/// For a call that suits them. Unlike the decode kernel, the short one may take more than
/// kDecodeRows, and then takes all sequences.
ShortSplit short_split_of(const PagedAttentionParams& params, const Launch& launch);

// The rest is for calls that are routed here.

std::size_t decode_workspace(const PagedAttentionParams& params, const Launch& launch);

/// Computes the sequences that have at most kDecodeRows, and leaves the others alone.
void launch_decode_kernels(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                           const Launch& launch);

/// CMake compiles each dtype as a unit of its own.
template <typename T>
void launch_decode_kernels_as(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                              const PagedPlan& plan, ShortSplit cut, const Launch& launch);

}  // namespace fulmen::kernels::cuda
