// What the paged kernels have in common: the arguments, the start of the work, and a row's end.
#pragma once

#include "kernels/cuda/attention/masking.cuh"
#include "kernels/cuda/attention/score_mod/head_values.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/device/gather.cuh"
#include "kernels/cuda/paged/row_softmax.cuh"
#include "kernels/cuda/paged/workspace.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cuda {

inline HeadShape value_pool_shape(const PagedAttentionParams& params,
                                  const ScoreModParams& mod_params) {
  HeadShape values = pool_shape(params);
  values.head_dim = mod_params.value_dim;
  return values;
}

/// Turns a quad's row of bf16 pairs into fp16, with its largest element at 2^14 or just above.
/// Returns the power of two that undoes the scaling.
template <int kWords>
FULMEN_DEVICE float narrow_to_fp16(std::uint32_t (&pairs)[kWords]) {
  std::uint32_t largest = 0;
#pragma unroll
  for (const std::uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
  const float2 both = unpack_pair<__nv_bfloat16>(largest);
  const int exponent = max(__float_as_int(quad_max(fmaxf(both.x, both.y))) >> 23, 15);
  const float factor = __int_as_float((268 - exponent) << 23);
#pragma unroll
  for (std::uint32_t& pair : pairs) {
    const float2 floats = unpack_pair<__nv_bfloat16>(pair);
    pair = pack_pair<__half>(floats.x * factor, floats.y * factor);
  }
  return __int_as_float((exponent - 14) << 23);
}

/// How long L2 keeps keys and values. Evicting them first leaves it the kernels' code, the table
/// and the partial results. But a line that several heads share must wait for all of their workers.
inline std::uint64_t l2_policy_of(const PagedAttentionParams& params) {
  constexpr std::uint64_t kNormal = 0x1000000000000000,
                          kFirst = 0x12f0000000000000;  // createpolicy's.
  const AttentionProblem& problem = params.problem;
  const bool shared =
      problem.kv_heads > 1 && problem.head_dim * size_of(params.cache.k.dtype) < 128;
  return shared ? kNormal : kFirst;
}

/// A row of a tile, in q's shape.
struct TokenHead {
  int token, head;
};

/// Four columns of a row's partial result.
struct RowPart {
  float4 sums{};
  RowProbs probs;

  /// From, and to, a row that is laid out as in PartialResults.
  static FULMEN_DEVICE RowPart read(const float* row, int column, int columns) {
    return {*reinterpret_cast<const float4*>(row + column),
            *reinterpret_cast<const RowProbs*>(row + columns)};
  }
  FULMEN_DEVICE void write(float* row, int column, int columns) const {
    *reinterpret_cast<float4*>(row + column) = sums;
    if (column == 0) *reinterpret_cast<RowProbs*>(row + columns) = probs;
  }

  /// Takes in later keys.
  FULMEN_DEVICE void merge(const RowPart& later, ScoreScale scale) {
    const auto blend = probs.merge(later.probs, scale);
    sums = {blend(sums.x, later.sums.x), blend(sums.y, later.sums.y), blend(sums.z, later.sums.z),
            blend(sums.w, later.sums.w)};
  }

  /// Merges the parts of `lanes` neighbouring lanes, a power of two. The whole warp calls it.
  FULMEN_DEVICE RowPart over_lanes(int lanes, ScoreScale scale) const {
    float top = probs.reference;
    for (int distance = 1; distance < lanes; distance *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, distance));
    }
    const float factor = scale.factor(probs.reference, top);
    float x[] = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor,
                 probs.sum * factor};
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (float& term : x) term += __shfl_xor_sync(kWholeWarp, term, distance);
    }
    return {{x[0], x[1], x[2], x[3]}, {top, x[4]}};
  }
};

/// Turns one row's raw products into scores, with softcap and ALiBi.
struct RowMod {
  float scale;  ///< Under a cap, of tanh's argument.
  float cap;    ///< 0 for none.
  float slope;
  int position;

  /// The two steps come apart so that a tile's branch on the cap can enclose all of its elements.
  template <bool kExact = false>
  FULMEN_DEVICE float capped(float product) const {
    return __fmul_rn(softcap_tanh<kExact>(__fmul_rn(product, scale)), cap);
  }
  FULMEN_DEVICE float uncapped(float product) const { return __fmul_rn(product, scale); }
  FULMEN_DEVICE float sloped(float score, float distance) const {
    return fmaf(-slope, fabsf(distance), score);
  }
};

struct PagedCall {
  PagedPlan plan;
  RowSource q, k, v;
  RowSink out;
  RowTensor lse;
  HeadScale k_scale, v_scale;
  PartialResults partials;
  MergeTask* tasks;
  int* counter;
  std::uint64_t l2_policy;
  int early_keys = 0;  ///< How many a block asks L2 for.
  bool modifies_scores;
  float softcap, inverse_cap;
  HeadValues slopes, sinks;

  PagedCall(const PagedAttentionParams& params, const ScoreModParams& mod_params,
            const PagedPlan& paged_plan, const PagedWorkspace& workspace)
      : plan(paged_plan),
        q(params.q, query_shape(params.problem)),
        k(params.cache.k, pool_shape(params)),
        v(params.cache.v, value_pool_shape(params, mod_params)),
        out(params.out, mod_params.value_dim),
        lse(params.lse),
        k_scale(params.cache.k_scale),
        v_scale(params.cache.v_scale),
        partials(workspace.layout),
        tasks(reinterpret_cast<MergeTask*>(static_cast<char*>(params.workspace) +
                                           PagedWorkspace::kTasks)),
        counter(static_cast<int*>(params.workspace)),
        l2_policy(l2_policy_of(params)),
        modifies_scores(mod_params.softcap > 0.0F || mod_params.alibi_slopes.present()),
        softcap(mod_params.softcap > 0.0F ? bounded_softcap(mod_params) : 0.0F),
        inverse_cap(softcap > 0.0F ? 1.0F / softcap : 1.0F),
        slopes(mod_params.alibi_slopes),
        sinks(mod_params.sinks) {
    partials.data =
        reinterpret_cast<float*>(static_cast<char*>(params.workspace) + workspace.partials);
  }

  /// Lets so many blocks ask L2 for so many bytes in all: enough to last until the kernel's own
  /// loads take over, and little enough to stay there.
  void start_early(int bytes, int blocks) {
    if (k.chunked && v.chunked) early_keys = bytes / blocks / (k.row_bytes + v.row_bytes);
  }

  /// Where a key with that entry of the page table lies in pools that are aligned, in 16 bytes.
  template <int kElementBytes>
  FULMEN_DEVICE std::uint32_t chunk_of(int entry, int key) const {
    constexpr int kChunk = 16 / kElementBytes;
    const std::uint32_t page = clamped(entry, 0, plan.table.pages - 1);
    const std::uint32_t slot = key % plan.page_size;
    return page * static_cast<std::uint32_t>(std::uint64_t(k.tensor.batch_stride) / kChunk) +
           slot * static_cast<std::uint32_t>(std::uint64_t(k.tensor.row_stride) / kChunk);
  }

  /// Starts a copy of 16 bytes of a pool, from Ampere on.
  FULMEN_DEVICE void stream_chunk(std::uint32_t target, const void* source) const {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
        "l"(source), "l"(l2_policy)
        : "memory");
#endif
  }

  FULMEN_DEVICE float product_scale(int kv_head) const {
    return __fmul_rn(plan.problem.scale, k_scale[kv_head]);
  }

  /// For the softmax, which gets raw products unless the call changes scores.
  FULMEN_DEVICE ScoreScale score_scale(int kv_head) const {
    return ScoreScale::of(modifies_scores ? 1.0F : product_scale(kv_head));
  }

  FULMEN_DEVICE TokenHead place_of(const TileRows& rows, int row, int kv_head) const {
    return {rows.q_start + (rows.first + row) / plan.group,
            kv_head * plan.group + (rows.first + row) % plan.group};
  }

  /// Rows past the tile's end act as its last.
  FULMEN_DEVICE RowMod score_mod_of(const WorkItem& item, int row) const {
    const TokenHead place = place_of(item.rows, min(row, item.rows.count - 1), item.kv_head);
    const Sequence& sequence = item.sequence;
    const bool sloped = slopes.present() && !item.rows.spare;
    return {__fmul_rn(product_scale(item.kv_head), inverse_cap), softcap,
            sloped ? load_float(slopes.data, slopes.dtype, slopes.offset(item.index, place.head))
                   : 0.0F,
            sequence.k_len - sequence.q_len + place.token - sequence.q_start};
  }

  /// For a warp's 16 rows from `row` on, and the keys from `key` on. It comes before the mask.
  template <bool kExact, int kKeys>
  FULMEN_DEVICE void modify_scores(Accumulator<kKeys>& scores, const WorkItem& item, int row,
                                   int key) const {
    const int lane = lane_index();
    const RowMod rows[] = {score_mod_of(item, row + fragment_row(lane, 0)),
                           score_mod_of(item, row + fragment_row(lane, 1))};
    if (softcap > 0.0F) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i)
        scores[i] = rows[fragment_half(i)].template capped<kExact>(scores[i]);
    } else {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] = rows[fragment_half(i)].uncapped(scores[i]);
    }
    if (!slopes.present()) return;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const RowMod& own = rows[fragment_half(i)];
      const auto first = static_cast<float>(own.position - key - fragment_column(lane, 0));
      scores[i] = own.sloped(scores[i], first - static_cast<float>(fragment_column(0, i)));
    }
  }

  /// Rows past the tile's end act as its last, so that they never need the slow softmax by
  /// themselves.
  FULMEN_DEVICE int token_of(const WorkItem& item, int row) const {
    return (item.rows.first + min(row, item.rows.count - 1)) / plan.group;
  }

  /// For `count` rows from `row` on. The whole warp calls it.
  FULMEN_DEVICE Seen seen_by(const WorkItem& item, int row, int count) const {
    const Range tokens{token_of(item, row), token_of(item, row + count - 1) + 1};
    const Range any = item.sequence.keys_seen_by_any(tokens);
    const Range all = item.sequence.keys_seen_by_all(tokens);
    return {{uniform(any.begin), uniform(row < item.rows.count ? any.end : 0)},
            {uniform(all.begin), uniform(all.end)}};
  }

  /// Readies a warp's raw products for the softmax.
  template <bool kExact = false, int kKeys>
  FULMEN_DEVICE void modify_and_mask(Accumulator<kKeys>& scores, const WorkItem& item, Seen seen,
                                     int row, int key, ScoreScale scale) const {
    if (modifies_scores) modify_scores<kExact>(scores, item, row, key);
    if (seen.meets_all(key, kKeys)) return;
    Range kept[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = token_of(item, row + fragment_row(lane_index(), half));
      const Range keys = item.sequence.keys_seen_by_any({token, token + 1});
      kept[half] = {keys.begin - key, keys.end - key};
    }
    scores.keep_columns(kept, scale.hidden());
  }

  /// What normalises a row's output, and its LSE, both with its sink. The row needn't exist.
  FULMEN_DEVICE RowEnd end_of(const TileRows& rows, int head, int kv_head, RowProbs probs) const {
    if (!sinks.present() || rows.spare) return probs.end(score_scale(kv_head), v_scale[kv_head]);
    return probs.end(score_scale(kv_head), v_scale[kv_head],
                     load_float(sinks.data, sinks.dtype, sinks.offset(0, head)));
  }

  /// Normalises and stores a warp's 16 rows from `row` on, at `column`; with column 0, their LSE.
  template <typename T, int kColumns>
  FULMEN_DEVICE void finish_rows(const TileRows& rows, int row, int kv_head, int column,
                                 Accumulator<kColumns>& sums, const RowProbs (&probs)[2]) const {
    TokenHead places[2];
    float factors[2];
    row += fragment_row(lane_index(), 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TokenHead place = places[half] = place_of(rows, row + 8 * half, kv_head);
      const RowEnd end = end_of(rows, place.head, kv_head, probs[half]);
      factors[half] = end.factor;
      if (lse.data != nullptr && column == 0 && row + 8 * half < rows.count &&
          lane_index() % 4 == 0) {
        lse.at(rows.batch, place.token, place.head) = end.lse;
      }
    }
    sums.scale_rows(factors);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_row<T>(
          sums, half, out,
          {rows.batch, places[half].token, places[half].head, row + 8 * half < rows.count, column});
    }
  }

  /// Normalises and stores some columns of a row, and with the first of them its LSE.
  template <int kWidth>
  FULMEN_DEVICE void finish(const TileRows& rows, int row, int kv_head, int column,
                            const float (&sums)[kWidth], RowProbs probs) const {
    const TokenHead place = place_of(rows, row, kv_head);
    const RowEnd end = end_of(rows, place.head, kv_head, probs);
    const HeadTensor& target = out.tensor;
    const std::int64_t start = target.offset(rows.batch, place.token, place.head);
    if (kWidth == 4 && out.wide && target.dtype != DType::kFloat32) {
      const auto pair = [&](int i) {
        const float low = __fmul_rn(sums[i % kWidth], end.factor);
        const float high = __fmul_rn(sums[(i + 1) % kWidth], end.factor);
        return target.dtype == DType::kFloat16 ? pack_pair<__half>(low, high)
                                               : pack_pair<__nv_bfloat16>(low, high);
      };
      store_if(column < out.head_dim, static_cast<__half*>(target.data) + start + column, pair(0),
               pair(2));
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (column + i >= out.head_dim) break;
        store_float(target.data, target.dtype, start + (column + i) * target.dim_stride,
                    __fmul_rn(sums[i], end.factor));
      }
    }
    if (lse.data != nullptr && column == 0) {
      lse.at(rows.batch, place.token, place.head) = end.lse;
    }
  }

  FULMEN_DEVICE void finish(const TileRows& rows, int row, int kv_head, int column,
                            const RowPart& part) const {
    finish(rows, row, kv_head, column, {part.sums.x, part.sums.y, part.sums.z, part.sums.w},
           part.probs);
  }
};

/// A whole warp calls this, after the kernel before has ended.
FULMEN_DEVICE void start_scheduler(SplitKvScheduler& scheduler, const PagedPlan& plan) {
  const int lane = lane_index();
  PagedWork total = SplitKvScheduler::work_of_run(plan, lane);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const PagedWork before{__shfl_up_sync(kWholeWarp, total.shared_blocks, distance),
                           __shfl_up_sync(kWholeWarp, total.whole_tiles, distance)};
    if (lane >= distance) total = total.plus(before);
  }
  scheduler.set_total(lane, total);
  __syncwarp();
  if (lane == 0) scheduler.start(plan, static_cast<int>(blockIdx.x));
}

}  // namespace fulmen::kernels::cuda
