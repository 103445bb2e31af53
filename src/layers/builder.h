// What layers declare while a model is being built: parameters, caches and rotary embeddings. The
// engine provides the memory for each.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/parameters.h"
#include "layers/rope.h"
#include "layers/shard.h"

namespace fulmen::layers {

/// What one layer keeps of each token, on this rank.
struct CacheSpec {
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  /// The keys that a query sees, its own among them. Older ones need not be kept.
  std::optional<int> window = std::nullopt;
  /// The values are the start of the keys, and take no memory of their own.
  bool is_latent = false;
};

struct Builder {
  checkpoint::Parameters& parameters;
  Shard shard;
  /// The option, if it was given. Some kinds of RoPE depend on it.
  std::optional<int> max_model_len;

  std::vector<CacheSpec> caches = {};
  std::vector<Rope> ropes = {};

  /// These give the number by which a Pass finds it.
  int declare(const CacheSpec& cache) {
    caches.push_back(cache);
    return static_cast<int>(caches.size()) - 1;
  }
  int declare(const Rope& rope) {
    ropes.push_back(rope);
    return static_cast<int>(ropes.size()) - 1;
  }
};

}  // namespace fulmen::layers
