// LoRA for many adapters in one batch. kernels/params/lora.h has the method and the layouts.
#pragma once

#include <cstdint>

#include "fulmen/gemm.h"
#include "fulmen/tensor.h"
#include "kernels/params/lora.h"

namespace fulmen::ops {

inline constexpr int kLoraTileWords = sizeof(kernels::LoraTile) / sizeof(std::int32_t);
inline constexpr int kLoraTermWords = sizeof(kernels::LoraTerm) / sizeof(std::int32_t);

/// One linear layer's part of every slot.
struct LoraWeights {
  kernels::LoraShape shape;
  int rank = 0;        ///< No term has a higher one.
  TensorView weights;  ///< [slots, shape.elements()]
  TensorView terms;    ///< int32 [slots, kLoraTermWords for each segment]
};

/// The floats of scratch memory that `add_lora` needs.
std::int64_t lora_scratch(const LoraWeights& lora, std::int64_t tokens);

/// Writes activation(sums + scale B A x) to `out`, where each token has its tile's adapter.
///
/// `x` is [T, inputs] and `sums` [T, outputs], with dense rows. Without an activation, `out` is
/// `sums`. `tiles` is int32 [N, kLoraTileWords], and has each token once. No queued kernel may
/// still be writing it or `lora`'s tensors.
void add_lora(const TensorView& x, const LoraWeights& lora, const TensorView& tiles,
              const TensorView& sums, Activation activation, const TensorView& out,
              const TensorView& scratch, const Context& context);

}  // namespace fulmen::ops
