// A decoder-only transformer as data. A family fills this in, and Decoder runs it.
//
// The shape is the whole model's, and the tensors are one rank's share: some heads, some of each
// MLP's width, and some of the vocabulary. What the ranks add up has its bias on the first alone.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "fulmen/experts.h"
#include "fulmen/gemm.h"
#include "fulmen/tensor.h"
#include "models/rope.h"
#include "models/share.h"
#include "ops/layers/layers.h"

namespace fulmen::models {

/// No size in config.json may be larger, so that the product of two can't overflow.
inline constexpr int kLargestSize = 1 << 24;

struct ModelShape {
  int layers = 0;
  int hidden = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int intermediate = 0;
  int vocabulary = 0;
  int context = 0;
};

struct Linear {
  Weight weight;
  std::optional<TensorView> bias = std::nullopt;
};

struct Attention {
  Linear qkv;  ///< All the query heads, then the keys', then the values'.
  Linear out;
  /// Applied to each head, before the rotation.
  std::optional<ops::Norm> q_norm = std::nullopt;
  std::optional<ops::Norm> k_norm = std::nullopt;
  std::optional<float> scale = std::nullopt;
  std::optional<int> window = std::nullopt;  ///< The keys that a query sees, its own among them.
  std::optional<TensorView> sinks = std::nullopt;  ///< fp32, for each head.
  /// For an FP8 cache.
  float k_scale = 1;
  float v_scale = 1;
};

struct Mlp {
  Linear up;  ///< With kSwiglu, the gate's rows and then the up projection's.
  Activation activation = Activation::kNone;
  Linear down;
};

struct Experts {
  Linear router;
  Weight up, down;
  ExpertsOptions options;
};

using FeedForward = std::variant<Mlp, Experts>;

struct Block {
  ops::Norm attention_norm;
  Attention attention;
  /// Without it, an Mlp runs beside the attention, on the same input.
  std::optional<ops::Norm> mlp_norm;
  FeedForward mlp;
};

/// The views point into a Weights.
struct Model {
  ModelShape shape;
  Share share;
  TensorView token_table;                    ///< [vocabulary, hidden]
  std::optional<TensorView> position_table;  ///< [context, hidden]
  std::optional<Rope> rope;
  std::vector<Block> blocks;
  ops::Norm final_norm;
  Linear head;
};

}  // namespace fulmen::models
