// One warp's attention of up to 8 rows over its steps of a work item, with no shared memory.
//
// Keys and values are used once, so they go from global memory straight into mma.sync's operands.
// A product doesn't care in which order its terms, rows or columns come, so every lane simply loads
// runs of 16 bytes, and q and the output are ordered to match. With g = lane / 4 and t = lane % 4:
//
//   S = Q K^T       lane has quarter t of every 64 bytes of key g; gets row g at keys 2t, 2t + 1
//   O^T += V^T P^T  lane has eighth g of every 128 bytes of those keys; gets rows 2t, 2t + 1
//
// An FP8 cache is dequantised to fp16, for which there is an instruction. bf16 queries follow it
// there, scaled by a power of two.
#pragma once

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/paged/call.cuh"
#include "kernels/cuda/paged/decode/decode.h"

namespace fulmen::kernels::cuda {

/// A 16 x 8 result, plus 16 x 16 times 16 x 8.
template <typename T>
FULMEN_DEVICE void multiply_add(float (&sums)[4], uint4 left, uint2 right) {
  mma<T>(sums, {{left.x, left.y, left.z, left.w}}, right.x, right.y);
}

/// Loads 2 or 4 words that nothing will read again.
template <int kWords>
FULMEN_DEVICE void stream_words(std::uint32_t* words, const char* source, std::uint64_t policy) {
#if __CUDA_ARCH__ < 800
  using Words = std::conditional_t<kWords == 4, uint4, uint2>;
  const Words loaded = __ldcs(reinterpret_cast<const Words*>(source));
  memcpy(words, &loaded, sizeof(loaded));
#else
  if constexpr (kWords == 4) {
    asm volatile(
        "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "l"(source), "l"(policy));
  } else {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(source), "l"(policy));
  }
#endif
}

template <typename T, int kHeadDim, bool kFp8>
class DecodeWarp {
 public:
  static constexpr DecodeConfig kConfig{kHeadDim, kFp8};
  /// A row's partial result, as in PartialResults.
  using Row = float[kHeadDim + 4];

  FULMEN_DEVICE DecodeWarp(const PagedCall& call, const WorkItem& item)
      : call_(call),
        sequence_(item.index),
        readable_(item.keys),
        scale_(call.score_scale(item.kv_head)),
        k_start_(call.k.at(0, 0, item.kv_head) + lane_index() % 4 * 16),
        v_start_(call.v.at(0, 0, item.kv_head) + lane_index() / 4 * 4 * kValueRun) {}

  /// Each step's keys are asked for as soon as the last step's are used, and so are its values.
  FULMEN_DEVICE void run(const WorkItem& item, int warp) {
    constexpr int kStride = 1 << kConfig.key_shift();
    int first = item.blocks.begin * kStride + warp * kKeys;
    const int end = readable_.empty() ? 0 : min(item.blocks.end * kStride, readable_.end);
    if (first >= end) return;
    fetch_entries(first);
    locate(first, first + kStride);
    if (kOverlaps) load_keys(), load_values();
    load_queries(item);
#pragma unroll 1
    for (; first < end; first += kStride) {
      const bool more = kOverlaps && first + kStride < end;
      if (!kOverlaps) load_keys();
      float scores[4 * kTiles];
      multiply_keys(scores);
      if (kOverlaps) locate(first + kStride, first + 2 * kStride);
      if (more) load_keys();
      const int key = first + lane_index() % 4 * 2;
      if (call_.modifies_scores) change(scores, key);
      mask(scores, key);
      to_probs(scores);
      if (!kOverlaps) load_values(), locate(first + kStride, first + 2 * kStride);
      multiply_values(scores);
      if (more) load_values();
    }
  }

  FULMEN_DEVICE void write(Row (&rows)[kDecodeRows]) const {
    constexpr int kPairs = kFp8 ? 2 * kValueRun : kValueRun;
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kHeadDim / 16; ++i) {
      const int dim = 2 * ((i / kPairs * 8 + lane / 4) * kPairs + i % kPairs);
      *reinterpret_cast<float2*>(&rows[lane % 4 * 2][dim]) = {output_[i][0], output_[i][2]};
      *reinterpret_cast<float2*>(&rows[lane % 4 * 2 + 1][dim]) = {output_[i][1], output_[i][3]};
    }
    const float2 probs{reference_, quad_sum(sum_)};
    if (lane % 4 == 0) *reinterpret_cast<float2*>(&rows[lane / 4][kHeadDim]) = probs;
  }

 private:
  using Half = std::conditional_t<kFp8, __half, T>;
  static constexpr int kRowBytes = kConfig.row_bytes();
  static constexpr int kKeys = kConfig.step_keys();
  static constexpr bool kOverlaps = !kConfig.is_wide();
  static constexpr int kTiles = kKeys / 16;
  static constexpr int kOwnKeys = ceil_div(kKeys, 32);
  static constexpr int kValueRun = min(kRowBytes / 32, 4);  ///< In words.

  /// A key that must not be read stands for the nearest that may, and is then masked.
  FULMEN_DEVICE int own_key(int first, int i) const {
    return clamped(first + 32 * i + lane_index() % kKeys, readable_.begin, readable_.end - 1);
  }

  FULMEN_DEVICE void fetch_entries(int first) {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i)
      entries_[i] = *call_.plan.entry_of(sequence_, own_key(first, i));
  }

  /// Finds one step's rows from its entries, and fetches the next step's.
  FULMEN_DEVICE void locate(int first, int next) {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      chunks_[i] = call_.chunk_of < kFp8 ? 1 : 2 > (entries_[i], own_key(first, i));
    }
    fetch_entries(next);
  }

  /// The compiler must know `known`; `own` is below 8.
  FULMEN_DEVICE const char* row_of(const char* start, int known, int own) const {
    return start +
           std::uint64_t{__shfl_sync(kWholeWarp, chunks_[known / 32], known % 32 + own)} * 16;
  }

  FULMEN_DEVICE void load_keys() {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const char* row = row_of(k_start_, 8 * i, lane_index() / 4);
#pragma unroll
      for (int run = 0; run < kRowBytes / 64; ++run)
        stream_words<4>(&keys_[i][4 * run], row + 64 * run, call_.l2_policy);
    }
  }

  FULMEN_DEVICE void load_values() {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const char* row = row_of(v_start_, i / 2 * 8, lane_index() % 4 * 2 + i % 2);
#pragma unroll
      for (int word = 0; word < kRowBytes / 32; word += kValueRun) {
        stream_words<kValueRun>(&values_[i][word], row + 32 * word, call_.l2_policy);
      }
    }
  }

  /// Rows past the tile's end repeat its last.
  FULMEN_DEVICE void load_queries(const WorkItem& item) {
    constexpr int kRun = kFp8 ? 2 : 1;
    const int lane = lane_index();
    const TokenHead place =
        call_.place_of(item.rows, min(lane / 4, item.rows.count - 1), item.kv_head);
    const auto* row =
        reinterpret_cast<const uint4*>(call_.q.at(item.rows.batch, place.token, place.head));
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
      const uint4 words = row[(i / kRun * 4 + lane % 4) * kRun + i % kRun];
      queries_[4 * i] = words.x, queries_[4 * i + 1] = words.y;
      queries_[4 * i + 2] = words.z, queries_[4 * i + 3] = words.w;
    }
    const int token = place.token - item.rows.q_start;
    seen_ = item.sequence.keys_seen_by_any({token, token + 1});
    unscale_ = scale_.sign;
    if (call_.modifies_scores) score_mod_ = call_.score_mod_of(item, lane / 4);
    if constexpr (!std::is_same_v<T, Half>) unscale_ *= narrow_to_fp16(queries_);
  }

  /// Gives raw products times the scale's sign.
  FULMEN_DEVICE void multiply_keys(float (&scores)[4 * kTiles]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      float sums[4] = {};
#pragma unroll
      for (int step = 0; step < kHeadDim / 16; ++step) {
        const uint4 left{queries_[2 * step], 0, queries_[2 * step + 1], 0};
        if constexpr (kFp8) {
          multiply_add<Half>(sums, left, dequantize_fp8<Half>(keys_[i][step]));
        } else {
          multiply_add<Half>(sums, left, {keys_[i][2 * step], keys_[i][2 * step + 1]});
        }
      }
      scores[2 * i] = __fmul_rn(sums[0], unscale_);
      scores[2 * i + 1] = __fmul_rn(sums[1], unscale_);
    }
  }

  /// Score i's key, counted from the lane's first.
  static FULMEN_DEVICE int key_of(int i) { return i / 2 * 8 + i % 2; }

  FULMEN_DEVICE void change(float (&scores)[4 * kTiles], int key) const {
    const auto distance = static_cast<float>(score_mod_.position - key);
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const float score =
          call_.softcap > 0.0F ? score_mod_.capped(scores[i]) : score_mod_.uncapped(scores[i]);
      scores[i] = score_mod_.sloped(score, distance - static_cast<float>(key_of(i)));
    }
  }

  FULMEN_DEVICE void mask(float (&scores)[4 * kTiles], int key) const {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const auto place = static_cast<unsigned>(key - seen_.begin + key_of(i));
      if (place >= static_cast<unsigned>(seen_.size())) scores[i] = -kInfinity;
    }
  }

  FULMEN_DEVICE void to_probs(float (&scores)[4 * kTiles]) {
    float top = reference_;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) top = fmaxf(top, scores[i]);
    if (any_lane(top != reference_)) {
      top = quad_max(top);
      const float factor = scale_.factor(reference_, top);
      const int source = lane_index() % 4 * 8;
      const float factors[] = {__shfl_sync(kWholeWarp, factor, source),
                               __shfl_sync(kWholeWarp, factor, source + 4)};
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; ++i) output_[i / 4][i % 4] *= factors[i % 2];
      sum_ *= factor;
      reference_ = top;
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      scores[i] = scale_.factor(scores[i], reference_);
      sum_ += scores[i];
    }
  }

  FULMEN_DEVICE void multiply_values(const float (&probs)[4 * kTiles]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; i += 4) {
      const uint2 right{pack_pair<Half>(probs[i], probs[i + 1]),
                        pack_pair<Half>(probs[i + 2], probs[i + 3])};
#pragma unroll
      for (int pair = 0; pair < kHeadDim / 16; ++pair) {
        const uint2 near = paired(values_[i], values_[i + 1], pair);
        const uint2 far = paired(values_[i + 2], values_[i + 3], pair);
        multiply_add<Half>(output_[pair], {near.x, near.y, far.x, far.y}, right);
      }
    }
  }

  /// The lane's dim 2 * pair of two keys, and then its next dim of both.
  static FULMEN_DEVICE uint2 paired(const std::uint32_t* one, const std::uint32_t* other,
                                    int pair) {
    if constexpr (kFp8) {
      return dequantize_fp8<Half>(
          __byte_perm(one[pair / 2], other[pair / 2], pair % 2 == 0 ? 0x5140 : 0x7362));
    } else {
      return {__byte_perm(one[pair], other[pair], 0x5410),
              __byte_perm(one[pair], other[pair], 0x7632)};
    }
  }

  const PagedCall& call_;
  int sequence_;
  Range readable_, seen_;
  ScoreScale scale_;
  float unscale_;
  RowMod score_mod_{};
  const char* k_start_;
  const char* v_start_;

  int entries_[kOwnKeys];
  std::uint32_t chunks_[kOwnKeys];  ///< Where the lane's own keys lie in a pool, in 16 bytes.
  std::uint32_t queries_[kHeadDim / 8];
  std::uint32_t keys_[kKeys / 8][kRowBytes / 16];
  std::uint32_t values_[4 * kTiles][kRowBytes / 32];
  float output_[kHeadDim / 16][4] = {};
  float reference_ = -kInfinity;
  float sum_ = 0.0F;  ///< This lane's share.
};

/// Merges what a block's warps wrote.
template <int kRowFloats>
FULMEN_DEVICE RowPart merge_warps(const float (&results)[kDecodeWarps][kDecodeRows][kRowFloats],
                                  int row, int column, ScoreScale scale) {
  RowPart part;
#pragma unroll
  for (int warp = 0; warp < kDecodeWarps; ++warp) {
    part.merge(RowPart::read(results[warp][row], column, kRowFloats - 4), scale);
  }
  return part;
}

}  // namespace fulmen::kernels::cuda
