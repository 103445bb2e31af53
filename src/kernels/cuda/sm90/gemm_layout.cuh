// What the tiled product's warps share: its arguments and its shared memory.
#pragma once

#include "kernels/cuda/sm90/gemm_slabs.cuh"

namespace fulmen::kernels::sm90 {

struct TiledArguments {
  FactorMap a, b;
  CUtensorMap out_map;
  GemmParams params;
  TileOrder order;  ///< Of the clusters' tiles.
  int cluster;
  int slabs;       ///< Along the sum.
  bool has_terms;  ///< Whether there is a bias or a scale for the epilogue.
  bool out_by_tma;
  bool out_in_pairs, c_in_pairs;

  /// A block's tiles are first_tile(), and then each tile_step() further.
  FULMEN_DEVICE int first_tile() const { return static_cast<int>(blockIdx.x) >> (cluster - 1); }
  FULMEN_DEVICE int tile_step() const { return static_cast<int>(gridDim.x) >> (cluster - 1); }

  FULMEN_DEVICE TileOrder::Place place(int index) const {
    TileOrder::Place place = order.at(index);
    place.row = place.row * cluster + (static_cast<int>(blockIdx.x) & (cluster - 1));
    return place;
  }
};

template <typename T, GemmTile kTile>
struct TiledShared {
  static constexpr int kWarps = 4 * kTile.groups;
  static constexpr int kStages = kTile.stages();
  static constexpr int kRightSlabs = kTile.columns / kSlabRows;

  struct Stage {
    Slabs<T, kSlabRows> left[kTile.groups];
    Slabs<T, kTile.columns> right;
  };

  Stage stages[kStages];
  SharedTile<__half, 16, kSlabRows> out[kWarps][2];
  /// The tile's epilogue terms, with the columns in lane_order.
  alignas(16) float column_scales[kTile.columns];
  alignas(16) float biases[kTile.columns];
  float row_factors[kTile.rows()];

  Pipeline<kStages> pipeline;
  Pipeline<1> terms_pipeline;

  FULMEN_DEVICE void init_barriers(int cluster) {
    pipeline.init(1, kWarps * cluster);
    terms_pipeline.init(arrivals_of(2), arrivals_of(kWarps));
  }
};

}  // namespace fulmen::kernels::sm90
