// Fill attention layers' caches, and compute nothing else: no queries, no attention, no output.
//
// Each keeps its own copy of the few rows that make keys and values, so that one GEMM gives them.
#pragma once

#include <optional>
#include <vector>

#include "layers/attention.h"
#include "layers/mla.h"

namespace fulmen::layers {

/// For layers of one shape that all take the same input. Their keys are normalised head by head, or
/// not at all.
class KvWriter {
 public:
  struct Layer {
    StoredAttention stored;
    CachedAttention cache;
  };

  KvWriter(Builder& builder, const std::vector<Layer>& layers);

  void operator()(Pass& pass, const Input& x) const;

 private:
  Linear projection_;  ///< All the layers' keys, and then their values.
  std::optional<Norm> key_norm_;
  std::vector<CachedAttention> caches_;
  int head_dim_;
};

class LatentWriter {
 public:
  LatentWriter(Builder& builder, const StoredMla& stored, const CachedAttention& cache);

  void operator()(Pass& pass, const Input& x) const;

 private:
  Linear down_;
  Norm norm_;
  CachedAttention cache_;
  int rope_dim_;
};

}  // namespace fulmen::layers
