// Results that several blocks make in parts, and the kernel that combines those in a fixed order.
//
// Parts are contiguous fp32 [batch, row, head, part, dim]. Kernels see them as a tensor with a head
// for each part.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "kernels/cuda/attention/addressable.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Split `index` of `count` steps. The splits differ by at most one step.
template <typename Count>
FULMEN_HOST_DEVICE Range split_of(int count, int index, const Count& splits) {
  const int share = count / splits;
  const int longer = count - share * splits;
  const int begin = index * share + min(index, longer);
  return {begin, begin + share + (index < longer ? 1 : 0)};
}

/// One tensor's parts. With none, kernels write to the tensor itself.
struct Parts {
  HeadTensor tensor;
  HeadShape shape;
  int count = 0;
  std::size_t offset = 0;  ///< In the memory that the methods are given.

  [[nodiscard]] std::size_t end() const {
    const std::size_t vectors = std::size_t{1} * shape.batch * shape.rows * shape.heads * count;
    return offset + round_up<std::size_t>(sizeof(float) * vectors * shape.head_dim, 256);
  }

  [[nodiscard]] HeadTensor target(void* memory) const {
    if (count == 0) return tensor;
    const std::int64_t row = std::int64_t{shape.heads} * count * shape.head_dim;
    return {static_cast<char*>(memory) + offset, row * shape.rows, row, shape.head_dim};
  }
};

/// Writes the sum of the parts to their tensor; with none, zeros.
void add_parts(const Parts& parts, void* memory, const Launch& launch);

class GradientParts {
 public:
  GradientParts(const AttentionBackwardParams& params, int value_dim, int dq_parts, int dkv_parts)
      : dq_{params.dq, query_shape(params.problem), dq_parts},
        dk_{params.dk, key_shape(params.problem), dkv_parts, dq_.end()},
        dv_{params.dv, key_shape(params.problem, value_dim), dkv_parts, dk_.end()} {}

  [[nodiscard]] std::size_t bytes() const { return dv_.end(); }
  [[nodiscard]] HeadTensor dq(void* memory) const { return dq_.target(memory); }
  [[nodiscard]] HeadTensor dk(void* memory) const { return dk_.target(memory); }
  [[nodiscard]] HeadTensor dv(void* memory) const { return dv_.target(memory); }

  void add(void* memory, const Launch& launch) const {
    for (const Parts* parts : {&dq_, &dk_, &dv_}) {
      if (parts->count > 0) add_parts(*parts, memory, launch);
    }
  }

 private:
  Parts dq_, dk_, dv_;
};

/// Where a forward kernel writes.
///
/// A split gives its softmax's reference in place of an LSE, and the reciprocal of its sum beside
/// that: beside a huge reference, an LSE would round the sum away. Sinks join when splits are
/// combined.
struct ForwardResults {
  HeadTensor out;
  RowTensor lse, factors;
  HeadValues sinks;

  [[nodiscard]] FULMEN_HOST_DEVICE bool is_split() const { return factors.data != nullptr; }
};

/// A forward pass whose tiles each attend to `splits` runs of their keys.
class SplitKv {
 public:
  SplitKv(const AttentionForwardParams& params, const ScoreModParams& mod_params, int splits)
      : out_{params.out, query_shape(params.problem, mod_params.value_dim),
             splits > 1 ? splits : 0},
        references_{{}, query_shape(params.problem, 1), out_.count, out_.end()},
        factors_{{}, references_.shape, out_.count, references_.end()},
        lse_(params.lse),
        sinks_(mod_params.sinks) {}

  [[nodiscard]] std::size_t bytes() const { return factors_.end(); }

  [[nodiscard]] ForwardResults results(void* memory) const {
    if (out_.count == 0) return {out_.tensor, lse_, {}, sinks_};
    const auto rows = [&](const Parts& parts) {
      const HeadTensor target = parts.target(memory);
      return RowTensor{static_cast<float*>(target.data), target.batch_stride, target.row_stride, 1};
    };
    return {out_.target(memory), rows(references_), rows(factors_), {}};
  }

  void combine(void* memory, const Launch& launch) const;

 private:
  Parts out_, references_, factors_;
  RowTensor lse_;
  HeadValues sinks_;
};

}  // namespace fulmen::kernels::cuda
