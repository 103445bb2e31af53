// Which kernels a call over a paged cache gets, on any GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/paged/multi_row/plan.h"

namespace fulmen::kernels::cuda {

/// A kernel for decode steps takes the sequences that have few rows for each key/value head, and a
/// backend's unified kernel takes the rest.
struct PagedRoute {
  enum class Decode : std::uint8_t { kNone, kFewRows, kMultiRow };

  Decode decode = Decode::kNone;
  bool unified = true;

  [[nodiscard]] int least_unified_rows() const {
    if (decode == Decode::kNone) return 0;
    return (decode == Decode::kFewRows ? kDecodeRows : kMultiRows) + 1;
  }
};

/// Unified kernels can't dequantise FP8 at the speed of memory. In a batch that may mix decode
/// steps with prefill, that outweighs two more launches from this many bytes on.
inline bool is_worth_two_kernels(const PagedAttentionParams& params) {
  constexpr double kLeastBytes = 32 << 20;
  const AttentionProblem& problem = params.problem;
  const double bytes =
      2.0 * (problem.batch - 1) * params.cache.table.capacity * problem.kv_heads * problem.head_dim;
  return size_of(params.cache.k.dtype) == 1 && problem.packed() && bytes >= kLeastBytes;
}

inline PagedRoute route_of(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                           const Launch& launch) {
  using enum PagedRoute::Decode;
  const std::int64_t rows = most_rows(params.problem);
  const bool suits_warps = suits_decode_kernels(params, mod_params);
  if (suits_warps && short_split_of(params, launch).parts > 0) return {kFewRows, false};
  const bool few_rows = suits_warps && !decode_config(params).is_wide();
  if (few_rows && rows <= kDecodeRows) return {kFewRows, false};
  const bool multi_row = suits_multi_row(params, mod_params, launch);
  // From there on, wgmma wins.
  const int most =
      size_of(params.cache.k.dtype) == 2 && params.problem.head_dim > 64 ? 32 : kMultiRows;
  if (multi_row && rows <= most) return {kMultiRow, false};
  if (!is_worth_two_kernels(params)) return {};
  return {few_rows ? kFewRows : multi_row ? kMultiRow : kNone};
}

std::size_t decode_workspace(PagedRoute route, const PagedAttentionParams& params,
                             const Launch& launch);

/// Launches the route's kernel for decode steps, if it has one.
void launch_decode(PagedRoute route, const PagedAttentionParams& params,
                   const ScoreModParams& mod_params, const Launch& launch);

}  // namespace fulmen::kernels::cuda
