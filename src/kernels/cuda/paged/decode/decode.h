// The paged kernels for sequences with only a few rows for each key/value head, on any GPU: the
// decode kernel and the short kernel.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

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
  /// Whether a warp's registers hold a step.
  [[nodiscard]] constexpr bool exists() const {
    return head_dim == 64 || head_dim == 128 || (fp8 && head_dim == 256);
  }
  /// A warp has 8 KB of keys and values in flight.
  [[nodiscard]] constexpr int step_keys() const { return 4096 / row_bytes(); }
  /// A block of keys is a step for each warp.
  [[nodiscard]] constexpr int key_shift() const {
    return std::countr_zero(static_cast<unsigned>(kDecodeWarps * step_keys()));
  }
};

inline DecodeConfig decode_config(const PagedAttentionParams& params) {
  return {params.problem.head_dim, size_of(params.cache.k.dtype) == 1};
}

/// With both, the kernels for few rows take the decode steps and a backend's unified kernel the
/// rest.
struct PagedRoute {
  bool decode, unified;

  [[nodiscard]] int least_unified_rows() const { return decode ? kDecodeRows + 1 : 0; }
};

PagedRoute route_of(const PagedAttentionParams& params, const ScoreModParams& mod_params);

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
