// The tiled product's computing warpgroups.
#pragma once

#include "kernels/cuda/sm90/gemm_store.cuh"

namespace fulmen::kernels::sm90 {

/// With kPromoted, the tensor cores only make short sums, which are added up in fp32.
template <typename T, GemmTile kTile, bool kPromoted>
class TiledConsumer {
 public:
  using Shared = TiledShared<T, kTile>;

  FULMEN_DEVICE TiledConsumer(const TiledArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp), ring_(shared.pipeline) {}

  FULMEN_DEVICE void run() {
    Cursor terms(shared_.terms_pipeline);
    int stored = 0;
    for (int index = arguments_.first_tile(); index < arguments_.order.count();
         index += arguments_.tile_step()) {
      const TileOrder::Place place = arguments_.place(index);
      sum_tile(place);
      if (arguments_.has_terms) terms.wait_full();
      TileStore<T, kTile>(arguments_, shared_, warp_, place).run(sums_, stored);
      if (arguments_.has_terms) terms.release();
    }
    wait_stores_read();
  }

 private:
  /// Registers hold the tile's sums and one short sum of this many columns.
  static constexpr int kPartColumns = 128;
  using Part = Accumulator<kPartColumns, SumOf<T>>;
  using Ring = Cursor<Shared::kStages>;

  FULMEN_DEVICE void sum_tile(TileOrder::Place place) {
    if constexpr (kPromoted) {
      sums_.clear();
      if (std::is_integral_v<T> || cuda::scales_by_depth(arguments_.params)) {
        sum_scaled_parts(place);
      } else {
        sum_parts();
      }
    } else if constexpr (sizeof(T) == 2) {
      if (arguments_.a.turned) {
        arguments_.b.turned ? sum_directly<true, true>() : sum_directly<true, false>();
      } else {
        arguments_.b.turned ? sum_directly<false, true>() : sum_directly<false, false>();
      }
    } else {
      sum_directly<false, false>();
    }
  }

  /// A slab's products are issued before those of the one before are waited for.
  template <bool kTurnedA, bool kTurnedB>
  FULMEN_DEVICE void sum_directly() {
    using Right = std::conditional_t<kTurnedB, SharedTile<T, kSlabRows, kTile.columns>,
                                     Slabs<T, kTile.columns>>;
    Ring running = ring_;
#pragma unroll 1
    for (int slab = 0; slab < arguments_.slabs; ++slab, ring_.advance()) {
      const auto& stage = shared_.stages[ring_.stage()];
      ring_.wait_full();
      begin_products(sums_);
      multiply(sums_, Factor<Slabs<T, kSlabRows>, kTurnedA>(stage.left[warp_ / 4], 0, 0),
               Factor<Right, kTurnedB>(reinterpret_cast<const Right&>(stage.right), 0, 0),
               slab == 0 ? Sum::kReplace : Sum::kAdd);
      commit_products();
      wait_products<1>();
      if (slab > 0) running.release_to_cluster(arguments_.cluster);
    }
    wait_products<0>(sums_);
    running.release_to_cluster(arguments_.cluster);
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
      ring_.wait_full();
      ring_.next().wait_full();
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kPartColumns) {
        Part part;
        begin_products(part);
        issue_part(part, ring_, column, Sum::kReplace);
        issue_part(part, ring_.next(), column, Sum::kAdd);
        commit_products();
        wait_products<0>(part);
        if (column + kPartColumns == kTile.columns) {
          ring_.release_to_cluster(arguments_.cluster);
          ring_.release_to_cluster(arguments_.cluster);
        }
        promote(sums_, column, part);
        hold(sums_);
      }
    }
  }

  FULMEN_DEVICE void sum_scaled_parts(TileOrder::Place place) {
    const GemmParams& params = arguments_.params;
    const int row = place.row * kTile.rows() + warp_ * 16 + cuda::lane_index() / 4;
    const auto start_of = [&](int column) {
      return slab_row(params, place.column, column / kSlabRows, Shared::kRightSlabs);
    };
#pragma unroll 1
    for (int slab = 0; slab < arguments_.slabs; ++slab) {
      const SlabScales left{params.a_scale, params.m, place.batch, slab};
      const SlabScales right{params.b_scale, params.n, place.batch, slab};
      ring_.wait_full();
      const float row_scales[] = {left.at(row), left.at(row + 8)};
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kPartColumns) {
        const float scales[] = {right.at(start_of(column)), right.at(start_of(column + kSlabRows))};
        Part part;
        begin_products(part);
        issue_part(part, ring_, column, Sum::kReplace);
        commit_products();
        wait_products<0>(part);
        if (column + kPartColumns == kTile.columns) ring_.release_to_cluster(arguments_.cluster);
#pragma unroll
        for (int first = 0; first < kPartColumns; first += kSlabRows) {
          const int start = start_of(column + first);
          if (right.alike(start)) {
            promote_scaled<kSlabRows>(sums_, column, part, first, row_scales,
                                      [&](int) { return scales[first / kSlabRows]; });
          } else {
            promote_scaled<kSlabRows>(sums_, column, part, first, row_scales,
                                      [&](int j) { return right.at(start + j); });
          }
        }
        hold(sums_);
      }
    }
  }

  const TiledArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.
  Ring ring_;
  Accumulator<kTile.columns, std::conditional_t<kPromoted, float, SumOf<T>>> sums_;
};

}  // namespace fulmen::kernels::sm90
