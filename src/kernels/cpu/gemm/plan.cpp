#include "kernels/cpu/gemm/plan.h"

#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

/// Above these rows, converting b once costs less than converting it for every few rows.
constexpr int kMostRowsForDots = 36;
constexpr int kMostRowsForSums = 18;
/// Pairs are packed faster, and multiplied faster.
constexpr int kMostRowsForDotsBesidePairs = 16;

/// fp32 sums of int8 products are exact up to this many elements.
constexpr int kExactDepth = 1024;
/// So many floats stay in the L2 cache.
constexpr int kCachedElements = 1 << 16;

/// The rows that the kernels keep in registers divide this.
constexpr int kRowMultiple = 6;

GemmWay way_for(const GemmParams& params, const Isa& isa) {
  const bool in_pairs = isa.multiply_bf16_pairs != nullptr && params.a.dtype == DType::kBFloat16 &&
                        params.b.dtype == DType::kBFloat16 && !params.batch_invariant;
  const GemmWay packed = in_pairs ? GemmWay::kPackedPairs : GemmWay::kPacked;
  if (params.b.column_stride == 1) {
    const int most = in_pairs ? kMostRowsForDotsBesidePairs : kMostRowsForDots;
    const bool streams = params.m <= most || params.batch_invariant;
    return streams ? GemmWay::kStreamedDots : packed;
  }
  const bool streams = params.b.row_stride == 1 && params.m <= kMostRowsForSums;
  return streams ? GemmWay::kStreamedSums : packed;
}

/// The largest task that suits the caches.
GemmPlan largest_task(GemmWay way, int m) {
  if (way == GemmWay::kStreamedDots) {
    const int rows = min(m, 48);
    return {way, rows, 512, kCachedElements / rows / kDotTerms * kDotTerms};
  }
  if (way == GemmWay::kStreamedSums)
    return {way, kMostRowsForSums, max(4096, 16384 / m), kPackedDepth};
  // Faster arithmetic needs more rows to pay for packing a panel of b.
  if (way == GemmWay::kPackedPairs) return {way, 512, 384, 2 * kPackedDepth};
  return {way, 384, 768, kPackedDepth};
}

/// Threads that share out the columns of a [K, N] matrix would each read short pieces of its rows,
/// at half the speed of memory.
bool should_split_k(const GemmParams& params, const GemmPlan& plan) {
  constexpr int kMostRows = 4;
  constexpr int kLongPiece = 4096;
  return plan.way == GemmWay::kStreamedSums && plan.threads > 1 && params.batch == 1 &&
         params.m <= kMostRows && params.k > plan.depth && params.n / plan.threads < kLongPiece;
}

}  // namespace

GemmPlan plan_gemm(const GemmParams& params, const Isa& isa, int threads) {
  GemmPlan plan = largest_task(way_for(params, isa), params.m);
  if (params.a.dtype == DType::kInt8) plan.depth = min(plan.depth, kExactDepth);
  if (params.has_k_scales()) {
    plan.depth = kScaleBlock;
  }
  constexpr double kRowsPerLoad = 8;  // Reading an element of b takes as long as so many rows do.
  const double cost = (params.m + kRowsPerLoad) * (params.k + kCostPerElement) * params.n;
  plan.threads = useful_threads(cost * params.batch, threads);

  plan.splits_k = should_split_k(params, plan);
  const int k_parts = plan.splits_k ? ceil_div(params.k, plan.depth) : 1;

  // Cut further until the threads get equal shares, or so many that a spare one doesn't matter.
  // Whole rows of a split depth are worth more than equal shares.
  const double enough = (plan.splits_k ? 1.0 : 8.0) * plan.threads;
  const int columns = params.out_columns();
  int row_parts = ceil_div(params.m, plan.rows);
  int column_parts = ceil_div(columns, plan.columns);
  while (true) {
    plan.rows = round_up(ceil_div(params.m, row_parts),
                         plan.way == GemmWay::kPackedPairs ? 2 * kMaxLanes : kRowMultiple);
    plan.columns = round_up(ceil_div(columns, column_parts), kMaxLanes);
    const double tasks = static_cast<double>(params.batch) * row_parts * column_parts * k_parts;
    if (tasks >= enough || static_cast<int>(tasks) % plan.threads == 0) break;
    if (plan.rows > plan.columns * (plan.way == GemmWay::kPackedPairs ? 2 : 1)) {
      ++row_parts;
    } else {
      ++column_parts;
    }
  }
  plan.rows = min(plan.rows, params.m);
  return plan;
}

}  // namespace fulmen::kernels::cpu
