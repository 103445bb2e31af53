// The forward pass, with its activations and its key/value cache.
//
// A pass only queues operations on buffers made beforehand. It allocates no tensor and reads none
// on the host, so its launches depend on nothing but the shapes in the Batch.
#pragma once

#include <cstdint>

#include "distributed/collectives.h"
#include "fulmen/tensor.h"
#include "models/model.h"
#include "runtime/memory.h"

namespace fulmen::models {

/// T new tokens of B sequences: int32, on the model's device.
struct Batch {
  TensorView tokens;     ///< [T]
  TensorView forwarded;  ///< [F]. The token -1 - j stands for the j-th of these.
  TensorView positions;  ///< [T]
  /// [B + 1]. It is not read if each sequence has one token, which spares attention some planning.
  TensorView cu_seqlens;
  TensorView lengths;     ///< [B], with the new tokens.
  TensorView page_table;  ///< [B, pages]
};

struct DecoderOptions {
  int max_tokens = 0;      ///< In a batch.
  int max_logit_rows = 0;  ///< In one call of `logits`.
  int positions = 0;       ///< In a sequence.
  int pages = 0;
  int page_size = 0;
  DType cache_dtype = DType::kFloat32;
  bool batch_invariant = false;
  /// From how many tokens on a layer with FP8 weights gets FP8 inputs.
  std::optional<int> fp8_tokens = std::nullopt;
  distributed::Collectives* collectives = nullptr;  ///< Null for a single rank.
};

/// The bytes of cache that one token takes on this rank.
std::int64_t cache_bytes_per_token(const Model& model, DType dtype);

/// The bytes that a Decoder takes beside its cache.
std::int64_t activation_bytes(const Model& model, const DecoderOptions& options);

class Decoder {
 public:
  /// `model` must outlive it.
  Decoder(const Model& model, const DecoderOptions& options, Context context);

  /// Adds the batch to the cache, and keeps each token's final state.
  void forward(const Batch& batch) const;
  /// fp32 [R, vocabulary], for the tokens of the last batch that `rows`, int32 [R], numbers in
  /// rising order.
  [[nodiscard]] TensorView logits(const Batch& batch, const TensorView& rows) const;

 private:
  void project(const TensorView& x, const Linear& layer, const TensorView& out,
               LinearOptions options = {}) const;
  /// The same for a block's layer, whose inputs may be rounded.
  void apply(const TensorView& x, const Linear& layer, const TensorView& out,
             const LinearOptions& options = {}) const;
  void attend(int layer, const Batch& batch, const TensorView& x, const TensorView& out) const;
  /// `adds` keeps what `out` holds.
  void feed_forward(const Mlp& mlp, const TensorView& x, const TensorView& out, bool adds) const;
  void feed_forward(const Experts& experts, const TensorView& x, const TensorView& out) const;
  void add_up_ranks(const TensorView& values) const;
  void gather_logits(const TensorView& chosen, const TensorView& logits) const;

  const Model& model_;
  int heads_, kv_heads_;  ///< This rank's.
  distributed::Collectives* collectives_;
  Context context_;
  bool batch_invariant_;
  std::optional<int> fp8_tokens_;
  runtime::Tensor rope_;   ///< [2, positions, pairs]
  runtime::Tensor cache_;  ///< [layers, 2, pages, page_size, Hk, D]
  runtime::Tensor
      stream_;  ///< [T, hidden]. The residual stream is fp32 whatever the model's dtype.
  runtime::Tensor normed_;  ///< [T, hidden]
  runtime::Tensor update_;  ///< [T, hidden]: what the next norm adds to the stream.
  runtime::Tensor qkv_;     ///< [T, (H + 2 Hk) D]
  runtime::Tensor mixed_;   ///< [T, H D]
  runtime::Tensor inner_;   ///< [T, intermediate]
  runtime::Tensor routes_;  ///< [T, experts]
  runtime::Tensor bytes_;   ///< A layer's inputs in FP8.
  runtime::Tensor scales_;  ///< [T], of those.
  runtime::Tensor chosen_;  ///< [R, hidden]
  runtime::Tensor logits_;  ///< [R, vocabulary]
  runtime::Tensor shares_;  ///< [1 + ranks, R, the largest share of the vocabulary]
};

}  // namespace fulmen::models
