// Score modifiers: how an attention call differs from plain attention. Plain kernels never see
// these structs.
//
//   score  = scale q·k, then softcap, then + bias, then - slope |p - j|, then the masks
//   probability = exp(score) / (exp(sink) + the sum of exp(score)), then dropout
#pragma once

#include <cstdint>

#include "fulmen/dtype.h"
#include "kernels/dropout.h"
#include "kernels/params/attention.h"
#include "kernels/portable.h"
#include "kernels/sequence.h"

namespace fulmen::kernels {

/// Heads wider than kMaxHeadDim: the limit, and the one for the keys of a paged cache.
inline constexpr int kMaxWideHeadDim = 512;
inline constexpr int kMaxWideKeyDim = 576;

/// [batch, head, query, key], with stride 0 on an axis that is broadcast. Absent when `data` is
/// null. Packed sequences may have masks, which count the packed rows, but no bias.
struct ScoreTensor {
  void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t query_stride = 0;
  std::int64_t key_stride = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] FULMEN_HOST_DEVICE bool present() const { return data != nullptr; }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t offset(int batch, int head, int query,
                                                       int key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
};

/// A number for each head of each sequence: from `data`, in any float dtype, or else `value`.
struct HeadValues {
  void* data = nullptr;
  std::int64_t sequence_stride = 0;
  std::int64_t head_stride = 0;
  DType dtype = DType::kFloat32;
  float value = 0.0F;

  [[nodiscard]] FULMEN_HOST_DEVICE bool present() const { return data != nullptr; }
  [[nodiscard]] FULMEN_HOST_DEVICE bool is_one() const { return !present() && value == 1.0F; }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t offset(int sequence, int head) const {
    return sequence * sequence_stride + head * head_stride;
  }
};

/// What a mask leaves of a block of scores. Any other byte means kPartial.
enum class BlockState : std::int8_t { kHidden, kPartial, kFull };

/// One BlockState for each `queries` x `keys` scores. In a partial block its bits decide, or the
/// dense mask; with neither, all is kept.
struct BlockMap {
  ScoreTensor states;
  int queries = 1;
  int keys = 1;
  ScoreTensor slots;  ///< int32: a partial block's index in `bits`, which may be out of range.
  const std::uint32_t* bits = nullptr;  ///< [stored, queries, ceil(keys / 32)], low bits first.
  int stored = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE BlockState at(int batch, int head, int block_row,
                                                 int block_column) const {
    return static_cast<const BlockState*>(
        states.data)[states.offset(batch, head, block_row, block_column)];
  }

  /// A bit for each of up to 32 keys from `key` on, for a call that has no dense mask.
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint32_t kept(int batch, int head, int query, int key,
                                                      int count) const {
    const int row = query / queries;
    int column = key / keys;
    std::uint32_t found = 0;
    for (int done = 0, first = key - column * keys; done < count; first = 0, ++column) {
      const int run = min(count - done, keys - first);
      const BlockState state = at(batch, head, row, column);
      std::uint32_t word = state == BlockState::kHidden ? 0 : ~0U;
      if (bits != nullptr) {
        // Loaded whatever the state, so that a GPU waits for both at once.
        const int slot =
            static_cast<const int*>(slots.data)[slots.offset(batch, head, row, column)];
        if (state != BlockState::kHidden && state != BlockState::kFull) {
          const auto line =
              std::int64_t{clamped(slot, 0, stored - 1)} * queries + query - row * queries;
          const std::uint32_t* words = bits + line * ((keys + 31) >> 5) + (first >> 5);
          const int shift = first & 31;
          word = words[0] >> shift;
          if (shift + run > 32) word |= words[1] << (32 - shift);
        }
      }
      found |= (word & ~0U >> (32 - run)) << done;
      done += run;
    }
    return found;
  }
};

struct ScoreModParams {
  int value_dim = 0;     ///< Of v and the output; 0 for the problem's head dim.
  float softcap = 0.0F;  ///< 0 for none.
  HeadValues alibi_slopes;
  HeadValues sinks;  ///< The spare rows outside all packed sequences have none.
  ScoreTensor bias;  ///< Any float dtype.
  ScoreTensor mask;  ///< Bytes; 0 hides.
  BlockMap blocks;
  DropoutPlan dropout;
  /// Multiply the stored values. Those of k and v are indexed by key/value head.
  HeadValues q_scale{.value = 1.0F}, k_scale{.value = 1.0F}, v_scale{.value = 1.0F};

  [[nodiscard]] FULMEN_HOST_DEVICE int value_dim_of(const AttentionProblem& problem) const {
    return value_dim > 0 ? value_dim : problem.head_dim;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE bool has_mask() const {
    return mask.present() || blocks.states.present();
  }
  /// How many options change the scores by arithmetic alone, and how many by what they load. Every
  /// backend chooses its kernels by these two.
  [[nodiscard]] int computed_mods() const { return int{softcap > 0} + int{alibi_slopes.present()}; }
  [[nodiscard]] int loaded_mods() const { return int{has_mask()} + int{bias.present()}; }
  /// Whether probabilities need more than a factor for each head. Sinks and the value dim don't.
  [[nodiscard]] bool reshapes_probs() const {
    return computed_mods() + loaded_mods() > 0 || dropout.active();
  }
  [[nodiscard]] bool modifies_scores() const {
    return reshapes_probs() || !q_scale.is_one() || !k_scale.is_one() || !v_scale.is_one();
  }
};

/// The further results of a backward pass. Kernels write every element of those that are present.
struct ScoreModGradients {
  ScoreTensor dbias;  ///< Summed over the axes on which its extent is 1.
  int batch = 0, heads = 0, queries = 0, keys = 0;  ///< The extents of dbias.
  HeadValues dsinks;
};

/// The position of the first query of sequence `index`, which is not one of the spare two.
FULMEN_HOST_DEVICE std::int64_t first_position(const AttentionProblem& problem,
                                               const Sequence& sequence, int index) {
  if (problem.q_offsets.data != nullptr) return problem.q_offsets[index];
  return problem.has_q_offset ? problem.q_offset : sequence.k_len - sequence.q_len;
}

/// A position cut in two so that its distance from key j, |near - j| + beyond, needs only 32 bits.
struct AlibiOrigin {
  int near = 0;
  float beyond = 0.0F;

  static FULMEN_HOST_DEVICE AlibiOrigin at(std::int64_t position) {
    const auto near = clamped<std::int64_t>(position, -kMaxExtent, kMaxExtent);
    return {static_cast<int>(near), static_cast<float>(max(position - near, near - position))};
  }
};

}  // namespace fulmen::kernels
