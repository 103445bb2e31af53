// A score modifier of attention as one sequence sees it. Forward, backward and paged attention all
// change their scores here, which makes backward's scores the very ones behind the LSE.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cpu {

inline Elements element_at(const HeadValues& values, int sequence, int head) {
  const std::int64_t bytes = values.offset(sequence, head) * size_of(values.dtype);
  return {static_cast<std::byte*>(values.data) + bytes, 1, 1, values.dtype};
}

inline Elements elements_at(const ScoreTensor& tensor, int batch, int head, int query, Range keys) {
  const std::int64_t bytes = tensor.offset(batch, head, query, keys.begin) * size_of(tensor.dtype);
  return {static_cast<std::byte*>(tensor.data) + bytes, tensor.key_stride, keys.size(),
          tensor.dtype == DType::kBool ? DType::kInt8 : tensor.dtype};
}

float value_at(const Isa& isa, const HeadValues& values, int sequence, int head);

/// A rectangle of a strip's scores.
struct Patch {
  Range rows;
  Range keys;
};

class ScoreMod {
 public:
  using Row = HeadGroup::Row;

  /// `index` is the sequence's. The spare ones are plain.
  ScoreMod(const Isa& isa, const AttentionProblem& problem, const ScoreModParams& mod_params,
           const Sequence& sequence, int index);

  [[nodiscard]] bool alters_scores() const { return alters_scores_; }
  [[nodiscard]] bool drops_probs() const { return drops_probs_; }
  [[nodiscard]] bool has_sinks() const { return mod_params_.sinks.present(); }
  [[nodiscard]] float sink(int head) const { return value(mod_params_.sinks, head); }
  [[nodiscard]] float value_scale(int kv_head) const { return value(mod_params_.v_scale, kv_head); }

  /// Of some rows and the keys that any of them sees, a patch outside which the masks keep nothing.
  [[nodiscard]] Patch kept(const Row* rows, const Range* visible, int count, Range keys) const {
    return has_mask_ && !keys.empty() ? search(rows, visible, count, keys)
                                      : Patch{{0, count}, keys};
  }

  /// Readies products for the softmax, and returns the tile to give it. If the scores are altered,
  /// `slopes`, where present, gets the derivative of each by its product.
  [[nodiscard]] ScoreTile apply(const ScoreTile& tile, const Row* rows, Tile slopes = {}) const {
    return alters_scores_ ? alter(tile, rows, slopes) : tile;
  }

  /// Multiplies a tile of probabilities by dropout's factors.
  void drop(const ScoreTile& tile, const Row* rows) const;
  /// Writes a row's factors somewhere in `room`, kMaxScoreKeys floats, and returns where.
  const float* draw_factors(Row row, Range keys, float* room) const;

 private:
  [[nodiscard]] float value(const HeadValues& values, int head) const {
    return values.present() ? value_at(isa_, values, index_, head) : values.value;
  }
  [[nodiscard]] int query_of(Row row) const { return row.token - first_token_; }

  [[nodiscard]] Patch search(const Row* rows, const Range* visible, int count, Range keys) const;
  [[nodiscard]] ScoreTile alter(ScoreTile tile, const Row* rows, Tile slopes) const;
  /// Calls `visit(state, part)` for each part of the keys that lies in one block.
  template <typename Visit>
  void for_each_block(Row row, Range keys, const Visit& visit) const;
  /// From the first to the last of `keys` that a partial block keeps.
  [[nodiscard]] Range kept_in_partial(Row row, Range keys) const;
  [[nodiscard]] Elements mask_row(Row row, Range keys) const {
    return elements_at(mod_params_.mask, index_, row.head, row.token,
                       {first_key_ + keys.begin, first_key_ + keys.end});
  }
  /// The block map's bits for up to 32 keys from `key` on, which end at `end`.
  [[nodiscard]] std::uint32_t mask_bits(Row row, int key, int end) const {
    return mod_params_.blocks.kept(index_, row.head, row.token, first_key_ + key,
                                   min(end - key, 32));
  }
  /// Writes 0 for each hidden key. Returns false instead if the blocks show that there is none.
  bool load_mask(Row row, Range keys, float* to) const;

  const Isa& isa_;
  const ScoreModParams& mod_params_;
  int index_;
  int first_token_;
  int first_key_;  ///< Masks count packed rows: `Row::token`, and this plus a key.
  int group_size_;
  std::int64_t first_position_;
  bool has_mask_;
  bool alters_scores_;
  bool drops_probs_;
};

}  // namespace fulmen::kernels::cpu
