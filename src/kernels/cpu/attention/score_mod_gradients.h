// The gradients of the bias and of the sinks, with the same bits for any thread count.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cpu {

/// Sums the gradients of scores in fp32, in a shape that follows the bias's:
///
///   no key axis     [B, H, Sq, 1]   key blocks add in the order in which they add to dq
///   no query axis   [B, H, 1, Sk]   each element has one task
///   both            the bias's      heads and batch entries that share it must take turns
class BiasGradient {
 public:
  BiasGradient(const AttentionProblem& problem, const ScoreModGradients& gradients);

  [[nodiscard]] bool wanted() const { return result_.present(); }
  [[nodiscard]] bool shared_by_batch() const { return wanted() && extents_[0] == 1; }
  [[nodiscard]] bool shared_by_heads() const { return wanted() && extents_[1] == 1; }

  /// Adds the gradients of one row's scores, which start at `keys.begin`.
  void add(int batch, HeadGroup::Row row, Range keys, const float* gradients);
  /// Sums over the remaining axes that the bias lacks, and rounds.
  void store(const Isa& isa, int threads) const;

 private:
  using Extents = std::array<int, 4>;

  void store_part(const Isa& isa, int batch, int head, int query, Range keys) const;

  ScoreTensor result_;
  Extents result_extents_;
  Extents extents_;
  ScoreTensor layout_;  ///< The strides of `sums_`.
  std::vector<float> sums_;
};

/// A sink is a key whose value is 0, so each row gives it -probability * delta.
void store_sink_gradients(const Isa& isa, const AttentionBackwardParams& params,
                          const HeadValues& sinks, const RowTensor& delta, const HeadValues& dsinks,
                          int threads);

}  // namespace fulmen::kernels::cpu
