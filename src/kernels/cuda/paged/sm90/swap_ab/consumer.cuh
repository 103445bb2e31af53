// The swap-AB kernel's computing warpgroups.
//
// With g = lane / 4 and t = lane % 4, a thread has rows 8j + 2t and 8j + 2t + 1 for every j:
//
//   S^T = K Q^T      of keys g and g + 8 of its warp's 16, in each 64
//   O^T += V^T P^T   of dims g and g + 8 likewise; from FP8, of dims 2g and 2g + 1
#pragma once

#include "kernels/cuda/device/sm90/wgmma.cuh"
#include "kernels/cuda/paged/queries.cuh"
#include "kernels/cuda/paged/sm90/swap_ab/layout.cuh"

namespace fulmen::kernels::sm90 {

template <typename Shared>
class SwapAbConsumer {
 public:
  FULMEN_DEVICE SwapAbConsumer(const cuda::PagedCall& call, Shared& shared, int warp)
      : call_(call),
        shared_(shared),
        group_(Shared::kConfig.groups() == 1 ? 0 : warp / 4),
        warp_(warp % 4),
        own_(shared.groups[group_]) {}

  FULMEN_DEVICE void run(const cuda::WorkItem& item) {
    const Range keys = Shared::keys_of(item);
    const Range plain = call_.seen_by(item, group_ * kRows, kRows).by_all;
    open_rows(item);
    Output output[kDimTiles] = {};
    float sums[kRows / 4] = {};
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += kKeys, ++turn_) {
      Scores scores[kKeyTiles];
      Values values[kValueTiles];
      multiply_keys(scores, values[0]);
      for_scores(scores, own_.multipliers, [](float& score, float by, int) { score *= by; });
      if (call_.modifies_scores) modify(scores, item, key);
      if (key < plain.begin || key + kKeys > plain.end) mask(scores, key);
      if (exceeds_references(scores)) rebase(scores, output, sums);
      hand_over_probs(scores, sums);
      multiply_values(output, values);
    }
    close_rows(item, output, sums);
  }

 private:
  static constexpr bool kFp8 = Shared::kConfig.fp8;
  static constexpr int kHeadDim = Shared::kConfig.head_dim;
  static constexpr int kRows = Shared::kConfig.group_rows();
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kKeyTiles = kKeys / 64;
  static constexpr int kDimTiles = ceil_div(kHeadDim, 64);
  /// The widest output leaves registers for only a part of the operands at a time.
  static constexpr bool kTight = kDimTiles * kRows > 128;
  static constexpr int kDepth = kTight ? 64 : kHeadDim;
  static constexpr int kValueTiles = kTight ? 2 : kDimTiles;
  /// How far a score may be above its reference, for its probability to fit fp16.
  static constexpr float kLargestExcess = 14.0F;

  using Half = typename Shared::Half;
  using Scores = Accumulator<kRows>;
  using Output = Accumulator<kRows>;
  using Values = Operand<Half, kKeys>;
  using Block = typename Shared::Block;

  FULMEN_DEVICE void meet() const { named_sync(1 + group_, kWarpgroup); }
  FULMEN_DEVICE auto cursor(int pool) const { return Cursor(shared_.pipelines[pool], turn_); }
  FULMEN_DEVICE int own_row() const { return 32 * warp_ + cuda::lane_index(); }

  /// Register i's place among the thread's rows.
  static FULMEN_DEVICE constexpr int slot_of(int i) { return i / 4 * 2 + i % 2; }
  static FULMEN_DEVICE int row_of(int slot) {
    return slot / 2 * 8 + cuda::lane_index() % 4 * 2 + slot % 2;
  }

  /// Calls visit(value, its row's entry of `table`, its row's slot).
  template <int kTiles, typename Visit>
  static FULMEN_DEVICE void for_scores(Accumulator<kRows> (&tiles)[kTiles], const float* table,
                                       const Visit& visit) {
#pragma unroll
    for (int first = 0; first < kRows / 2; first += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(table + row_of(slot_of(first)));
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        visit(tiles[i / 4][first + i % 4], i % 2 == 0 ? pair.x : pair.y, slot_of(first + i % 4));
      }
    }
  }

  /// Each warp readies 16 rows.
  FULMEN_DEVICE void open_rows(const cuda::WorkItem& item) {
    if (16 * warp_ < kRows) {
      const int first = group_ * kRows + 16 * warp_;
      Operand<Half, kHeadDim> queries;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = cuda::fragment_row(cuda::lane_index(), half);
        std::uint32_t words[kHeadDim / 8];
        cuda::read_query<kFp8>(call_, item, first + row, words);
        const bool narrows = kFp8 && call_.q.tensor.dtype == DType::kBFloat16;
        const float unscale = narrows ? cuda::narrow_to_fp16(words) : 1.0F;
#pragma unroll
        for (int i = 0; i < kHeadDim / 8; ++i) queries.pairs[2 * i + half] = words[i];

        const cuda::RowMod mod = call_.score_mod_of(item, first + row);
        const int token = call_.token_of(item, first + row);
        const int index = 16 * warp_ + row;
        if (cuda::lane_index() % 4 != 0) continue;
        own_.multipliers[index] = unscale * mod.scale * (mod.cap > 0.0F ? 1.0F : cuda::kLog2E);
        own_.references[index] = std::numeric_limits<float>::lowest();
        own_.seen[index] = item.sequence.keys_seen_by_any({token, token + 1});
        own_.slopes[index] = mod.slope * cuda::kLog2E;
      }
      __syncwarp();
      own_.q.write(16 * warp_, 0, queries);
      fence_shared_for_async();
    }
    meet();
  }

  /// The first of the values are dequantised meanwhile.
  FULMEN_DEVICE void multiply_keys(Scores (&scores)[kKeyTiles], Values& values) {
    Operand<Half, kDepth> keys[kKeyTiles];
    cursor(0).wait_full();
    const std::uint32_t block = shared_.blocks[0][cursor(0).stage()].address();
#pragma unroll
    for (int dim = 0; dim < kHeadDim; dim += kDepth) {
      const bool last = dim + kDepth == kHeadDim;
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        read_keys(keys[tile], block + (64 * tile + 16 * warp_) * Block::kPitch, dim);
      }
      if (last) cursor(0).release();
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        wgmma_fence(scores[tile], keys[tile]);
        multiply(scores[tile], keys[tile], Factor<decltype(own_.q), false>(own_.q, 0, dim),
                 dim == 0 ? Sum::kReplace : Sum::kAdd);
      }
      wgmma_commit();
      if (last && !kTight) read_values(values, 0);
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) wgmma_wait<0>(scores[tile], keys[tile]);
    }
  }

  static FULMEN_DEVICE void read_keys(Operand<Half, kDepth>& keys, std::uint32_t rows, int dim) {
    constexpr int kRun = kFp8 ? 32 : 16;
#pragma unroll
    for (int run = 0; run < kDepth / kRun; ++run) {
      const cuda::Fragment loaded = sm80::Factor<Block, false>{rows, 0}.left(0, dim / kRun + run);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kFp8) {
          const uint2 pairs = cuda::dequantize_fp8<Half>(loaded.words[i]);
          std::uint32_t* step = &keys.pairs[8 * run + i / 2 * 4];
          step[i % 2] = pairs.x, step[i % 2 + 2] = pairs.y;
        } else {
          keys.pairs[4 * run + i] = loaded.words[i];
        }
      }
    }
  }

  /// At head dim 96, two warps' second tile is whatever lies in the padding, and is never stored.
  FULMEN_DEVICE void read_values(Values& values, int tile) {
    if (tile == 0) cursor(1).wait_full();
    const std::uint32_t block = shared_.blocks[1][cursor(1).stage()].address();
    if constexpr (kFp8) {
      const std::uint32_t start = block + Block::offset(cuda::lane_index(), 4 * tile + warp_);
#pragma unroll
      for (int run = 0; run < kKeys / 32; ++run) {
        const cuda::Fragment loaded = cuda::load_matrices<true>(start + 32 * run * Block::kPitch);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2 pairs = cuda::dequantize_fp8<Half>(__byte_perm(loaded.words[i], 0, 0x3120));
          values.pairs[8 * run + 2 * i] = pairs.x, values.pairs[8 * run + 2 * i + 1] = pairs.y;
        }
      }
    } else {
      const sm80::Factor<Block, true> dims{block, 2U * warp_};
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        const cuda::Fragment loaded = dims.left(4 * tile, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) values.pairs[4 * step + i] = loaded.words[i];
      }
    }
    if (tile == kDimTiles - 1) cursor(1).release();
  }

  FULMEN_DEVICE void multiply_values(Output (&output)[kDimTiles], Values (&values)[kValueTiles]) {
#pragma unroll
    for (int first = 0; first < kDimTiles; first += kValueTiles) {
#pragma unroll
      for (int i = 0; i < kValueTiles; ++i) {
        if (i > 0 || kTight) read_values(values[i], first + i);
        wgmma_fence(output[first + i], values[i]);
        multiply(output[first + i], values[i], columns_of(own_.probs), Sum::kAdd);
      }
      wgmma_commit();
#pragma unroll
      for (int i = 0; i < kValueTiles; ++i) wgmma_wait<0>(output[first + i], values[i]);
    }
  }

  /// Calls visit(score, its key, its row).
  template <typename Visit>
  FULMEN_DEVICE void for_keys(Scores (&scores)[kKeyTiles], int key, const Visit& visit) const {
    key += 16 * warp_ + cuda::lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        visit(scores[tile][i], key + 64 * tile + 8 * cuda::fragment_half(i), row_of(slot_of(i)));
      }
    }
  }

  FULMEN_DEVICE void modify(Scores (&scores)[kKeyTiles], const cuda::WorkItem& item, int key) {
    if (call_.softcap > 0.0F) {
      for_keys(scores, key, [cap = call_.softcap * cuda::kLog2E](float& score, int, int) {
        score = cuda::softcap_tanh<false>(score) * cap;
      });
    }
    if (!call_.slopes.present()) return;
    const int first = item.sequence.k_len - item.sequence.q_len;
    for_keys(scores, key, [&](float& score, int own_key, int row) {
      const int distance = first + call_.token_of(item, group_ * kRows + row) - own_key;
      score = fmaf(-own_.slopes[row], fabsf(static_cast<float>(distance)), score);
    });
  }

  FULMEN_DEVICE void mask(Scores (&scores)[kKeyTiles], int key) const {
    for_keys(scores, key, [&](float& score, int own_key, int row) {
      const Range seen = own_.seen[row];
      if (own_key < seen.begin || own_key >= seen.end) score = -cuda::kInfinity;
    });
  }

  static FULMEN_DEVICE float largest(const Scores (&scores)[kKeyTiles], int slot) {
    const int i = slot / 2 * 4 + slot % 2;
    float top = fmaxf(scores[0][i], scores[0][i + 2]);
    if constexpr (kKeyTiles > 1) top = fmaxf(top, fmaxf(scores[1][i], scores[1][i + 2]));
    return top;
  }

  /// For the whole warpgroup, whose barrier also shows that the last probabilities have been read.
  FULMEN_DEVICE bool exceeds_references(const Scores (&scores)[kKeyTiles]) const {
    float excess[2] = {};
#pragma unroll
    for (int slot = 0; slot < kRows / 4; slot += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(own_.references + row_of(slot));
      excess[0] = fmaxf(excess[0], largest(scores, slot) - pair.x);
      excess[1] = fmaxf(excess[1], largest(scores, slot + 1) - pair.y);
    }
    int any;
    asm volatile(
        "{ .reg .pred p; setp.gt.f32 p, %1, %2; bar.red.or.pred p, %3, 128, p;"
        "  selp.b32 %0, 1, 0, p; }"
        : "=r"(any)
        : "f"(fmaxf(excess[0], excess[1])), "f"(kLargestExcess), "r"(1 + group_)
        : "memory");
    return cuda::any_lane(any != 0);
  }

  /// Folds of(slot) over all keys, and calls finish(row, result) from one thread for each row.
  template <typename Of, typename Fold, typename Finish>
  FULMEN_DEVICE void fold_rows(const Of& of, const Fold& fold, const Finish& finish) {
#pragma unroll
    for (int slot = 0; slot < kRows / 4; slot += 2) {
      // Even keys' lanes go on with the first row of a pair, and odd ones' with the second.
      const bool odd = (cuda::lane_index() & 4) != 0;
      const float first = of(slot), second = of(slot + 1);
      float x =
          fold(odd ? second : first, __shfl_xor_sync(cuda::kWholeWarp, odd ? first : second, 4));
      x = fold(x, __shfl_xor_sync(cuda::kWholeWarp, x, 8));
      x = fold(x, __shfl_xor_sync(cuda::kWholeWarp, x, 16));
      if (cuda::lane_index() < 8) own_.folded[warp_][row_of(slot) + int{odd}] = x;
    }
    meet();
    if (const int row = own_row(); row < kRows) {
      const auto& parts = own_.folded;
      finish(row, fold(fold(parts[0][row], parts[1][row]), fold(parts[2][row], parts[3][row])));
    }
    __syncwarp();
    meet();
  }

  FULMEN_DEVICE void rebase(const Scores (&scores)[kKeyTiles], Output (&output)[kDimTiles],
                            float (&sums)[kRows / 4]) {
    fold_rows([&](int slot) { return largest(scores, slot); },
              [](float a, float b) { return fmaxf(a, b); },
              [&](int row, float top) {
                const float reference = own_.references[row];
                top = own_.references[row] = fmaxf(top, reference);
                own_.factors[row] = cuda::fast_exp2(reference - top);
              });
    for_scores(output, own_.factors, [](float& value, float factor, int) { value *= factor; });
#pragma unroll
    for (int slot = 0; slot < kRows / 4; ++slot) sums[slot] *= own_.factors[row_of(slot)];
  }

  FULMEN_DEVICE void hand_over_probs(Scores (&scores)[kKeyTiles], float (&sums)[kRows / 4]) {
    for_scores(scores, own_.references, [&](float& score, float reference, int slot) {
      sums[slot] += score = cuda::fast_exp2(score - reference);
    });
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Operand<Half, kRows> probs;
      probs.round_from(scores[tile]);
      own_.probs.write(64 * tile + 16 * warp_, 0, probs);
    }
    fence_shared_for_async();
    meet();
  }

  FULMEN_DEVICE void close_rows(const cuda::WorkItem& item, Output (&output)[kDimTiles],
                                const float (&sums)[kRows / 4]) {
    fold_rows([&](int slot) { return sums[slot]; }, [](float a, float b) { return a + b; },
              [&](int row, float sum) { close_row(item, row, sum); });
    for_scores(output, own_.factors, [](float& value, float factor, int) { value *= factor; });
    const DType dtype = cuda::uniform(item.slot) >= 0 ? DType::kFloat32 : call_.out.tensor.dtype;
    if (dtype == DType::kFloat32) {
      store<float>(output);
    } else {
      kFp8&& dtype == DType::kBFloat16 ? store<__nv_bfloat16>(output) : store<Half>(output);
    }
  }

  /// Writes the row's LSE or its part of it, and says where its output goes.
  FULMEN_DEVICE void close_row(const cuda::WorkItem& item, int index, float sum) {
    const int row = group_ * kRows + index;
    own_.targets[index] = nullptr;
    own_.factors[index] = 1.0F;
    if (row >= item.rows.count) return;
    const float unit = call_.score_scale(item.kv_head).log2_size();
    const cuda::RowProbs probs{
        sum == 0.0F ? -cuda::kInfinity : __fdividef(own_.references[index], unit), sum};
    if (item.slot >= 0) {
      float* partial = call_.partials.at(item.slot, item.kv_head, row);
      *reinterpret_cast<cuda::RowProbs*>(partial + kHeadDim) = probs;
      own_.targets[index] = partial;
      return;
    }
    const cuda::TokenHead place = call_.place_of(item.rows, row, item.kv_head);
    const cuda::RowEnd end = call_.end_of(item.rows, place.head, item.kv_head, probs);
    if (call_.lse.data != nullptr) call_.lse.at(item.rows.batch, place.token, place.head) = end.lse;
    const HeadTensor& out = call_.out.tensor;
    const std::int64_t start = out.offset(item.rows.batch, place.token, place.head);
    own_.targets[index] =
        static_cast<char*>(out.data) + start * (out.dtype == DType::kFloat32 ? 4 : 2);
    own_.factors[index] = end.factor;
  }

  template <typename Element>
  FULMEN_DEVICE void store(const Output (&output)[kDimTiles]) const {
    const int g = cuda::lane_index() / 4;
    const bool odd = g % 2 != 0;
    const int dim = 16 * warp_ + (kFp8 ? 2 * g : odd ? g + 7 : g);
#pragma unroll
    for (int slot = 0; slot < kRows / 4; ++slot) {
      auto* row = static_cast<Element*>(own_.targets[row_of(slot)]);
      const int i = slot / 2 * 4 + slot % 2;
#pragma unroll
      for (int tile = 0; tile < kDimTiles; ++tile) {
        const bool exists = row != nullptr && (64 * tile + 64 <= kHeadDim || warp_ < 2);
        Element* target = row + dim + 64 * tile;
        float low = output[tile][i], high = output[tile][i + 2];
        if constexpr (!kFp8) {
          const float other = __shfl_xor_sync(cuda::kWholeWarp, odd ? low : high, 4);
          low = odd ? other : low, high = odd ? high : other;
        }
        if constexpr (std::is_same_v<Element, float>) {
          cuda::store_if(exists, target, low, high);
        } else {
          asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(
                           int{exists}),
                       "l"(target), "r"(cuda::pack_pair<Element>(low, high)));
        }
      }
    }
  }

  const cuda::PagedCall& call_;
  Shared& shared_;
  int group_;
  int warp_;  ///< In its warpgroup.
  typename Shared::Group& own_;
  unsigned turn_ = 0;  ///< The blocks of keys so far.
};

}  // namespace fulmen::kernels::sm90
