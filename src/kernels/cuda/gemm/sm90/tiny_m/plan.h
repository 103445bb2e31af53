// Which GEMMs the tiny-M kernel takes, and how it cuts them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/cuda/gemm/sm90/tiny_m/layout.h"

namespace fulmen::kernels::sm90 {

inline bool tiny_m_takes(const GemmParams& params) {
  const auto is_plain = [&](const GemmParams& view, const Matrix& operand, int rows) {
    return cuda::layout_of(view, operand, rows) == cuda::OperandLayout::kPlain;
  };
  const DType dtype = params.a.dtype;
  const int tokens = tiny_m_tokens(params);
  if (tokens == 0 || tokens > kTinyMLimit || params.k == 0 ||
      params.k % (kKTileBytes / size_of(dtype)) != 0 || params.batch > 1 ||
      dtype != params.b.dtype || min(params.m, params.groups) > kTinyMGroups) {
    return false;
  }
  return (size_of(dtype) == 2 || dtype == DType::kFloat8E4M3) && !params.is_k_grouped() &&
         !params.a_scale.varies_along_k() && is_plain(params, params.a, params.m) &&
         is_plain(as_stored(params), params.b, params.n);
}

/// The rows of b in a tile, for which the busiest block reads least. That is as if as many groups
/// had rows as can.
inline int tiny_m_tile(const GemmParams& params, int blocks) {
  constexpr int kTurnRows = 2;  // What a further tile costs.
  int best = 0;
  std::int64_t least = 0;
  for (int rows = 2 * kPanelRows; rows > 0;
       rows -= params.is_gated() || rows > kPanelRows ? 16 : 8) {
    const auto tiles = std::int64_t{min(params.m, params.groups)} * column_tiles(params, rows);
    // A warpgroup that has a panel to itself sums in the order of K, as the other kernels do.
    if (params.batch_invariant && !params.is_gated() && rows <= kPanelRows) break;
    const std::int64_t turns = ceil_div<std::int64_t>(tiles, blocks);
    const std::int64_t cost = turns * (rows + kTurnRows + tiny_m_tokens(params) / 8);
    if (best == 0 || cost < least) best = rows, least = cost;
  }
  return best;
}

/// None where a kernel that splits K is faster.
inline std::optional<GemmPlan> tiny_m_plan(const GemmParams& params, int multiprocessors) {
  // In flight for each block, and asked of L2 while the kernel before still runs.
  constexpr int kStreamedBytes = 96 << 10;
  constexpr int kEarlyBytes = 160 << 10;
  constexpr int kRingBytes = 180 << 10;
  // Fewer rows are read at less than memory's speed, which only a short K can afford.
  constexpr int kLeastRows = 32;
  constexpr int kShortKTiles = 16;

  if (!tiny_m_takes(params)) return std::nullopt;
  const int tile_n = tiny_m_tile(params, multiprocessors / 2 * 2);
  const int tokens = tiny_m_tokens(params);
  const int k_tiles = cuda::k_tile_count(params);
  if (tile_n < kLeastRows && k_tiles > kShortKTiles) return std::nullopt;
  // Every block reads all of a from L2.
  if (tokens > 2 * tile_n) return std::nullopt;
  const int pair = !params.is_grouped() && tokens > tile_n ? 2 : 1;

  const TinyMLayout layout(params, tile_n);
  const int tiles = min(params.m, params.groups) * ceil_div(column_tiles(params, tile_n), pair);
  const int turns = ceil_div(tiles, multiprocessors / pair);
  const int k_tile_bytes = tile_n * kKTileBytes;
  // Where there is nothing to stream, the small-M kernel ends a little sooner.
  if (!params.is_grouped() && std::int64_t{turns} * k_tiles * k_tile_bytes <= kStreamedBytes)
    return std::nullopt;
  const int stages = min(
      min(ceil_div(kStreamedBytes, layout.weight_bytes), turns * ceil_div(k_tiles, layout.depth)),
      min(kRingBytes / layout.stage_bytes, TinyMLayout::kMostStages));
  return GemmPlan{
      .kernel = cuda::GemmKernel::kTinyM,
      .tile_m = static_cast<int>(std::bit_ceil<unsigned>(max(tokens, 16))),
      .tile_n = tile_n,
      .pair_n = pair,
      .tiles = tiles,
      .k_tiles = k_tiles,
      .blocks = params.is_grouped() ? min(tiles, multiprocessors) : ceil_div(tiles, turns),
      .whole_tiles = tiles,
      .early_k_tiles =
          params.is_grouped() && !params.knows_ends ? 0 : min(kEarlyBytes / k_tile_bytes, k_tiles),
      .stages = stages};
}

}  // namespace fulmen::kernels::sm90
