// Where the tiny-M kernel's tiles lie, in the result and in shared memory.
#pragma once

#include "kernels/cuda/gemm/sm90/config.h"

namespace fulmen::kernels::sm90 {

inline constexpr int kTinyMLimit = 64;
/// Of those that have rows.
inline constexpr int kTinyMGroups = 256;

/// The most rows of a that meet one row of b.
inline int tiny_m_tokens(const GemmParams& params) {
  return params.is_grouped() ? params.tokens : params.m;
}

/// A plan's `tile_n` rows of b are one panel, or two of equal height.
///
/// A stage has two K tiles of a panel for each warpgroup, and then those of a. One TMA instruction
/// brings several, as a thread can issue too few for a K tile of a narrow panel to have its own.
struct TinyMLayout {
  static constexpr int kOwnKTiles = 2;
  static constexpr int kMostStages = 32;

  int tokens;                           ///< The rows of a that are loaded.
  int panels;                           ///< When gated, the gates and then their up projections.
  int panel_rows;                       ///< A multiple of 8, up to kPanelRows.
  int columns;                          ///< Of the result, in a tile.
  int depth = 2 * kOwnKTiles / panels;  ///< The K tiles that a stage covers.
  int weight_bytes = 2 * kOwnKTiles * panel_rows * kKTileBytes;
  int stage_bytes = weight_bytes + depth * tokens * kKTileBytes;

  TinyMLayout(const GemmParams& params, int tile_n)
      : tokens(round_up(tiny_m_tokens(params), 8)),
        panels(params.is_gated() || tile_n > kPanelRows ? 2 : 1),
        panel_rows(tile_n / panels),
        columns(params.is_gated() ? panel_rows : tile_n) {}
};

}  // namespace fulmen::kernels::sm90
