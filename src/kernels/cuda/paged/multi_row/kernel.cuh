// Decode steps of up to 64 rows for each key/value head, as with drafts or large groups, with
// mma.sync on any GPU from Ampere on.
//
// Algorithm. Small blocks work through work items (paged/split_kv.h), a round of four units of keys
// at a time. Each warp loads one unit, and computes on 16 rows: with up to 16 rows it takes one of
// the round's units, with up to 32 two, and otherwise all. Warps that have the same rows merge
// their results in the end.
//
// An FP8 cache stays FP8 in shared memory, and each warp dequantises its operands to fp16, for
// which there is an instruction. bf16 queries follow it there, scaled by a power of two. A lane
// finds four neighbouring dims in each word, so q and the output are ordered to match.
//
// Shared memory. The scheduler; a ring of rounds, which in the end holds the warps' results.
//
// Barriers. The block's, once for each round: it has landed, and the one before is free.
#pragma once

#include "kernels/cuda/device/sm80/shared_tile.cuh"
#include "kernels/cuda/paged/multi_row/plan.h"
#include "kernels/cuda/paged/queries.cuh"
#include "kernels/cuda/paged/split_results.cuh"
#include "kernels/cuda/paged/work_loop.cuh"

namespace fulmen::kernels::cuda {

struct MultiRowArguments {
  PagedCall call;
};

template <int kHeadDim, bool kFp8>
struct MultiRowShared {
  static constexpr MultiRowConfig kConfig{kHeadDim, kFp8};
  /// ldmatrix takes FP8 in pairs.
  using Tile = sm80::SharedTile<__half, kConfig.unit_keys(), kConfig.pitch() / 2>;

  struct Unit {
    Tile k, v;
  };
  /// In register order.
  struct Result {
    float4 output[kHeadDim / 8][32];
    RowProbs rows[2][32];
  };

  alignas(1024) WorkLoop items;
  union alignas(1024) {
    Unit ring[kConfig.stages()][kMultiRowWarps];
    Result results[kMultiRowWarps - 1];
  };
};

/// A warp's units of a work item. Lane i finds key i in the pools, a round ahead.
template <int kHeadDim, bool kFp8>
class UnitLoader {
 public:
  using Shared = MultiRowShared<kHeadDim, kFp8>;

  FULMEN_DEVICE UnitLoader(const PagedCall& call, const WorkItem& item, Range keys, int warp)
      : call_(call),
        table_(call.plan.entry_of(item.index, 0)),
        readable_(item.keys),
        end_(keys.end),
        key_(keys.begin + warp * kKeys),
        k_(call.k.at(0, 0, item.kv_head) + lane_index() % kLanes * 16),
        v_(call.v.at(0, 0, item.kv_head) + lane_index() % kLanes * 16),
        entry_(fetch_entry()) {}

  /// Starts the next unit, if there is one, as a group of chunks.
  FULMEN_DEVICE void load(std::uint32_t unit) {
    if (key_ < end_) {
      const std::uint32_t own = call_.chunk_of < kFp8 ? 1 : 2 > (entry_, own_key());
      key_ += kMultiRowWarps * kKeys;
      entry_ = fetch_entry();
      const unsigned lane = lane_index();
#pragma unroll
      for (unsigned first = 0; first < kKeys; first += 32 / kLanes) {
        const std::uint64_t start =
            std::uint64_t{__shfl_sync(kWholeWarp, own, first + lane / kLanes)} * 16;
        const std::uint32_t target = unit + first / 8 * 8 * Tile::kPitch +
                                     Tile::offset(first % 8 + lane / kLanes, lane % kLanes);
#pragma unroll
        for (int byte = 0; byte < kRowBytes; byte += 16 * kLanes) {
          if (byte + 16 * kLanes > kRowBytes && byte + 16 * (lane % kLanes) >= kRowBytes) continue;
          const std::uint32_t panel = target + byte / (16 * kLanes) * Tile::kPanelBytes;
          call_.stream_chunk(panel, k_ + start + byte);
          call_.stream_chunk(panel + Tile::kBytes, v_ + start + byte);
        }
      }
    }
    commit_chunks();
  }

 private:
  using Tile = typename Shared::Tile;
  static constexpr int kKeys = Tile::kRows;
  static constexpr int kLanes = Tile::kPanelChunks;
  static constexpr int kRowBytes = Shared::kConfig.row_bytes();

  /// A key that must not be read stands for the nearest that may, and is then masked.
  FULMEN_DEVICE int own_key() const {
    return clamped(key_ + lane_index() % kKeys, readable_.begin, readable_.end - 1);
  }
  FULMEN_DEVICE int fetch_entry() const {
    return table_[own_key() / call_.plan.page_size * call_.plan.table.entry_stride];
  }

  const PagedCall& call_;
  const std::int32_t* table_;
  Range readable_;
  int end_;
  int key_;  ///< The next unit's first.
  const char *k_, *v_;
  int entry_;
};

template <typename T, int kHeadDim, bool kFp8>
class MultiRowBlock {
 public:
  FULMEN_DEVICE MultiRowBlock(const PagedCall& call, const WorkItem& item)
      : call_(call),
        item_(item),
        shared_(dynamic_shared<Shared>()),
        warp_(uniform(static_cast<int>(threadIdx.x / 32))),
        slabs_(uniform(item.rows.count <= 16   ? 1
                       : item.rows.count <= 32 ? 2
                                               : 4)),
        row_((warp_ & (slabs_ - 1)) * 16),
        scale_(call.score_scale(item.kv_head)) {}

  FULMEN_DEVICE void run() {
    output_.clear();
    if (uniform(int{!item_.keys.empty()}) != 0) attend();
    RowProbs rows[] = {softmax_.row(0), softmax_.row(1)};
    if (slabs_ < kMultiRowWarps) merge_warps(rows);
    if (warp_ >= slabs_) return;
    if constexpr (kFp8) restore_order();
    SplitResults<kHeadDim>::template close_whole<T>(call_, item_, row_, 0, rows, output_);
  }

 private:
  using Shared = MultiRowShared<kHeadDim, kFp8>;
  using Tile = typename Shared::Tile;
  using Half = std::conditional_t<kFp8, __half, T>;
  static constexpr int kKeys = Tile::kRows;
  static constexpr int kStages = Shared::kConfig.stages();

  FULMEN_DEVICE std::uint32_t unit_at(int stage, int unit) const {
    return shared_.ring[0][0].k.address() + (stage * kMultiRowWarps + unit) * 2 * Tile::kBytes;
  }

  FULMEN_DEVICE void attend() {
    constexpr int kRound = kMultiRowWarps * kKeys;
    const Range keys{uniform(item_.blocks.begin * kRound),
                     uniform(min(item_.blocks.end * kRound, item_.keys.end))};
    UnitLoader<kHeadDim, kFp8> loader(call_, item_, keys, warp_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      read_query<kFp8>(call_, item_, row_ + fragment_row(lane_index(), half), queries_[half]);
    }
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) loader.load(unit_at(stage, warp_));
    if constexpr (!std::is_same_v<T, Half>) narrow_queries();
    const Seen seen = call_.seen_by(item_, row_, 16);
    const int first_unit = warp_ & -slabs_;

#pragma unroll 1
    for (int round = keys.begin, stage = 0; round < keys.end; round += kRound) {
      wait_chunks<kStages - 2>();
      __syncthreads();
      loader.load(unit_at(stage == 0 ? kStages - 1 : stage - 1, warp_));
#pragma unroll 1
      for (int unit = first_unit; unit < first_unit + slabs_; ++unit) {
        const int key = round + unit * kKeys;
        if (!seen.meets(key, kKeys)) continue;
        Accumulator<kKeys> scores;
        multiply_keys(scores, unit_at(stage, unit));
        call_.modify_and_mask(scores, item_, seen, row_, key, scale_);
        Operand<Half, kKeys> probs;
        softmax_.to_probs(scores, scale_, probs, output_, call_.slopes.present());
        multiply_values(probs, unit_at(stage, unit) + Tile::kBytes);
      }
      stage = stage + 1 < kStages ? stage + 1 : 0;
    }
  }

  FULMEN_DEVICE void narrow_queries() {
    unscale_[0] = narrow_to_fp16(queries_[0]);
    unscale_[1] = narrow_to_fp16(queries_[1]);
  }

  FULMEN_DEVICE Fragment query_step(int step) const {
    return {{queries_[0][2 * step], queries_[1][2 * step], queries_[0][2 * step + 1],
             queries_[1][2 * step + 1]}};
  }

  FULMEN_DEVICE void multiply_keys(Accumulator<kKeys>& scores, std::uint32_t address) const {
    const sm80::Factor<Tile, false> keys{address, 0};
    scores.clear();
#pragma unroll
    for (int run = 0; run < Shared::kConfig.row_bytes() / 32; ++run) {
#pragma unroll
      for (int group = 0; group < kKeys / 16; ++group) {
        const Fragment loaded = keys.right(group, run);
        float* sums = &scores.values[8 * group];
        if constexpr (kFp8) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint2 pairs = dequantize_fp8<Half>(loaded.words[i % 2 * 2 + i / 2]);
            mma<Half>(sums + i % 2 * 4, query_step(2 * run + i / 2), pairs.x, pairs.y);
          }
        } else {
          mma<Half>(sums, query_step(run), loaded);
        }
      }
    }
    if constexpr (!std::is_same_v<T, Half>) scores.scale_rows(unscale_);
  }

  /// From FP8, each 16 columns of the output have the even dims first, and then the odd ones.
  FULMEN_DEVICE void multiply_values(const Operand<Half, kKeys>& probs, std::uint32_t address) {
    const sm80::Factor<Tile, true> values{address, 0};
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int run = 0; run < Shared::kConfig.row_bytes() / 32; ++run) {
        const Fragment loaded = values.right(run, step);
        if constexpr (kFp8) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint2 near = dequantize_fp8<Half>(__byte_perm(loaded.words[2 * i], 0, 0x3120));
            const uint2 far = dequantize_fp8<Half>(__byte_perm(loaded.words[2 * i + 1], 0, 0x3120));
            mma<Half>(&output_.values[16 * run + 8 * i], fragment_of(probs, step),
                      {{near.x, far.x, near.y, far.y}});
          }
        } else {
          mma<Half>(&output_.values[8 * run], fragment_of(probs, step), loaded);
        }
      }
    }
  }

  /// Lane t of a quad has dims 4t to 4t + 3 of each 16, and needs 2t, 2t + 1 and those 8 further.
  FULMEN_DEVICE void restore_order() {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; i += 8) {
      float* own = &output_.values[i];
      float ordered[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int source = lane / 4 * 4 + j / 4 * 2 + lane % 4 / 2;
        const float low = __shfl_sync(kWholeWarp, own[j % 2 * 4 + (j & 2)], source);
        const float high = __shfl_sync(kWholeWarp, own[j % 2 * 4 + (j & 2) + 1], source);
        ordered[j] = lane % 2 == 0 ? low : high;
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) own[j] = ordered[j];
    }
  }

  /// Leaves the result in the first warp of those that have the same rows.
  FULMEN_DEVICE void merge_warps(RowProbs (&rows)[2]) {
    const int lane = lane_index();
    Accumulator<kHeadDim>& output = output_;
    __syncthreads();
    if (warp_ >= slabs_) {
      auto& result = shared_.results[warp_ - 1];
      result.rows[0][lane] = rows[0], result.rows[1][lane] = rows[1];
#pragma unroll
      for (int i = 0; i < output.kSize; i += 4) {
        result.output[i / 4][lane] = {output[i], output[i + 1], output[i + 2], output[i + 3]};
      }
    }
    __syncthreads();
    if (warp_ >= slabs_) return;
#pragma unroll 1
    for (int other = warp_ + slabs_; other < kMultiRowWarps; other += slabs_) {
      const auto& result = shared_.results[other - 1];
      const auto upper = rows[0].merge(result.rows[0][lane], scale_);
      const auto lower = rows[1].merge(result.rows[1][lane], scale_);
#pragma unroll
      for (int i = 0; i < output.kSize; i += 4) {
        const float4 word = result.output[i / 4][lane];
        output[i] = upper(output[i], word.x), output[i + 1] = upper(output[i + 1], word.y);
        output[i + 2] = lower(output[i + 2], word.z), output[i + 3] = lower(output[i + 3], word.w);
      }
    }
  }

  const PagedCall& call_;
  const WorkItem& item_;
  Shared& shared_;
  int warp_;
  int slabs_;  ///< Of 16 rows, in the work item: 1, 2 or 4.
  int row_;    ///< The warp's first.
  ScoreScale scale_;

  std::uint32_t queries_[2][kHeadDim / 8];
  float unscale_[2];
  Accumulator<kHeadDim> output_;
  RowSoftmax softmax_;
};

template <typename T, int kHeadDim, bool kFp8>
__global__ void __launch_bounds__(32 * kMultiRowWarps,
                                  MultiRowShared<kHeadDim, kFp8>::kConfig.blocks())
    multi_row_kernel(const __grid_constant__ MultiRowArguments arguments) {
  if constexpr (FULMEN_ARCHITECTURE >= 80) {
    dynamic_shared<MultiRowShared<kHeadDim, kFp8>>().items.run(
        arguments.call, [&](const WorkItem& item) {
          MultiRowBlock<T, kHeadDim, kFp8>(arguments.call, item).run();
        });
  }
}

template <typename T, int kHeadDim>
void launch_multi_row(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                      const MultiRowPlan& plan, const Launch& launch) {
  const MultiRowArguments arguments{{params, mod_params, plan.schedule, plan.workspace}};
  const auto launch_as = [&]<bool kFp8>() {
    using Shared = MultiRowShared<kHeadDim, kFp8>;
    if constexpr (Shared::kConfig.exists()) {
      static_assert(sizeof(Shared) == Shared::kConfig.shared_bytes());
      launch_items<multi_row_kernel<T, kHeadDim, kFp8>>(arguments, 32 * kMultiRowWarps,
                                                        sizeof(Shared), launch);
    }
  };
  plan.config.fp8 ? launch_as.template operator()<true>() : launch_as.template operator()<false>();
}

}  // namespace fulmen::kernels::cuda
