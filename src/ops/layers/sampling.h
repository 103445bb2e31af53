// Chooses tokens from logits. kernels/params/sampling.h says how.
#pragma once

#include <cstdint>

#include "fulmen/tensor.h"
#include "kernels/params/sampling.h"

namespace fulmen::ops {

/// The columns of an int32 tensor that holds one T in each row.
template <typename T>
inline constexpr std::int64_t kWordsIn = sizeof(T) / sizeof(std::int32_t);

struct Samples {
  TensorView tokens;        ///< int32 [R]
  TensorView logprobs;      ///< fp32 [R]
  TensorView top_tokens;    ///< int32 [R, K], with K at most V.
  TensorView top_logprobs;  ///< fp32 [R, K]
  TensorView history;       ///< int32, of any length. It is read too.
};

/// All int32.
struct SamplingRules {
  TensorView settings;     ///< R of kernels::SamplingRow.
  TensorView adjustments;  ///< Any number of kernels::TokenAdjustment.
  TensorView masks;        ///< Any number of rows with a bit for each token.
};

/// `logits` is fp32 [R, V] and is overwritten. Every tensor is contiguous.
void sample(const TensorView& logits, const SamplingRules& rules, const Samples& samples,
            const Context& context);

}  // namespace fulmen::ops
