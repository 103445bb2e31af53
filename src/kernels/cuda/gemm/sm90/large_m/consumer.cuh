// The tiled product's computing warpgroups.
#pragma once

#include "kernels/cuda/gemm/sm90/large_m/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/large_m/tile_iterator.cuh"

namespace fulmen::kernels::sm90 {

/// With kPromoted, the tensor cores only make short sums, which are added up in fp32.
template <typename T, GemmTile kTile, bool kPromoted, bool kGrouped>
class LargeMConsumer {
 public:
  using Shared = LargeMShared<T, kTile>;

  FULMEN_DEVICE LargeMConsumer(const LargeMArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp), ring_(shared.pipeline) {}

  FULMEN_DEVICE void run() {
    Cursor terms(shared_.terms_pipeline);
    int stored = 0;
    for_each_tile<kGrouped, false, false>(arguments_, shared_, [&](const LargeMWork& tile) {
      sum_tile(tile);
      if (arguments_.has_terms) terms.wait_full();
      TileStore<T, kTile, kGrouped>(arguments_, shared_, warp_, tile).run(sums_, stored);
      if (arguments_.has_terms) terms.release();
    });
    wait_stores_read();
  }

 private:
  /// Registers hold the tile's sums and one short sum of this many columns.
  static constexpr int kPartColumns = 128;
  using Part = Accumulator<kPartColumns, SumOf<T>>;
  using Ring = Cursor<Shared::kStages>;

  FULMEN_DEVICE void sum_tile(const LargeMWork& tile) {
    if (kGrouped && tile.row_slabs <= warp_ / 4) return pass_over();
    if constexpr (!kPromoted) {
      sum_slabs(sums_, arguments_.slabs);
    } else if constexpr (sizeof(T) == 2) {
      sum_splits();
    } else {
      sums_.clear();
      if (std::is_integral_v<T> || cuda::scales_by_depth(arguments_.params)) {
        sum_scaled_parts(tile);
      } else {
        sum_parts();
      }
    }
  }

  /// Leaves the tensor cores to the other warpgroup, when that one has all of the tile's rows.
  FULMEN_DEVICE void pass_over() {
#pragma unroll 1
    for (int slab = 0; slab < arguments_.slabs; ++slab) {
      ring_.wait_full();
      ring_.release();
    }
  }

  /// Gives the bits that the streamed kernel's cluster does.
  FULMEN_DEVICE void sum_splits() {
    sums_.clear();
#pragma unroll 1
    for (int split = 0; split < arguments_.splits; ++split) {
      Part part;
      sum_slabs(part, split_slabs(arguments_.slabs, split, arguments_.splits).size());
      promote(sums_, 0, part);
    }
  }

  template <typename Sums>
  FULMEN_DEVICE void sum_slabs(Sums& sums, int slabs) {
    if constexpr (sizeof(T) != 2) {
      sum_directly<false, false>(sums, slabs);
    } else if (!kGrouped && arguments_.a.turned) {
      arguments_.b.turned ? sum_directly<true, true>(sums, slabs)
                          : sum_directly<true, false>(sums, slabs);
    } else {
      arguments_.b.turned ? sum_directly<false, true>(sums, slabs)
                          : sum_directly<false, false>(sums, slabs);
    }
  }

  /// A slab's products are issued before those of the one before are waited for.
  template <bool kTransposedA, bool kTransposedB, typename Sums>
  FULMEN_DEVICE void sum_directly(Sums& sums, int slabs) {
    using Right = std::conditional_t<kTransposedB, SharedTile<T, kKTileRows, kTile.columns>,
                                     KTiles<T, kTile.columns>>;
    Ring running = ring_;
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, ring_.advance()) {
      const auto& stage = shared_.stages[ring_.stage()];
      ring_.wait_full();
      wgmma_fence(sums);
      multiply(sums, Factor<KTiles<T, kKTileRows>, kTransposedA>(stage.left[warp_ / 4], 0, 0),
               Factor<Right, kTransposedB>(reinterpret_cast<const Right&>(stage.right), 0, 0),
               slab == 0 ? Sum::kReplace : Sum::kAdd);
      wgmma_commit();
      wgmma_wait<1>();
      if (slab > 0) running.release();
    }
    wgmma_wait<0>(sums);
    running.release();
  }

  FULMEN_DEVICE void issue_part(Part& part, const Ring& ring, int column, Sum sum) {
    const auto& stage = shared_.stages[ring.stage()];
    multiply(part, rows_of(stage.left[warp_ / 4]), rows_of(stage.right, column), sum);
  }

  /// While one warpgroup adds, the other has the tensor cores.
  FULMEN_DEVICE void sum_parts() {
    static_assert(kFp8Span == 2);
#pragma unroll 1
    for (int slab = 0; slab < arguments_.slabs; slab += kFp8Span) {
      Ring second = ring_.next();
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kPartColumns) {
        const bool last = column + kPartColumns == kTile.columns;
        Part part;
        if (column == 0) ring_.wait_full();
        wgmma_fence(part);
        issue_part(part, ring_, column, Sum::kReplace);
        wgmma_commit();
        if (column == 0) second.wait_full();
        wgmma_fence();
        issue_part(part, second, column, Sum::kAdd);
        wgmma_commit();
        if (last) {
          wgmma_wait<1>();
          ring_.release();
        }
        wgmma_wait<0>(part);
        if (last) ring_.release();
        promote(sums_, column, part);
        hold(sums_);
      }
    }
  }

  FULMEN_DEVICE void sum_scaled_parts(const GroupTile& tile) {
    const GemmParams& params = arguments_.params;
    const int row = tile.rows.begin + warp_ * 16 + cuda::lane_index() / 4;
    const auto start_of = [&](int column) {
      return slab_row(params, tile.column, column / kKTileRows, Shared::kRightSlabs);
    };
#pragma unroll 1
    for (int slab = 0; slab < arguments_.slabs; ++slab) {
      const KTileScales left{params.a_scale, params.m, tile.group, slab};
      const KTileScales right{params.b_scale, params.n, tile.group, slab};
      ring_.wait_full();
      const float row_scales[] = {left.at(row), left.at(row + 8)};
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kPartColumns) {
        const float scales[] = {right.at(start_of(column)),
                                right.at(start_of(column + kKTileRows))};
        Part part;
        wgmma_fence(part);
        issue_part(part, ring_, column, Sum::kReplace);
        wgmma_commit();
        wgmma_wait<0>(part);
        if (column + kPartColumns == kTile.columns) ring_.release();
#pragma unroll
        for (int first = 0; first < kPartColumns; first += kKTileRows) {
          const int start = start_of(column + first);
          if (right.alike(start)) {
            promote_scaled<kKTileRows>(sums_, column, part, first, row_scales,
                                       [&](int) { return scales[first / kKTileRows]; });
          } else {
            promote_scaled<kKTileRows>(sums_, column, part, first, row_scales,
                                       [&](int j) { return right.at(start + j); });
          }
        }
        hold(sums_);
      }
    }
  }

  const LargeMArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.
  Ring ring_;
  Accumulator<kTile.columns, std::conditional_t<kPromoted, float, SumOf<T>>> sums_;
};

}  // namespace fulmen::kernels::sm90
