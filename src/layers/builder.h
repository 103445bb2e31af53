// What layers declare while a model is being built: parameters, caches, states and rotary
// embeddings. The engine provides the memory for each.
#pragma once

#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "checkpoint/parameters.h"
#include "core/text.h"
#include "layers/lora.h"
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
  /// The query heads that read each head; 0 if the layer can't read shared prefixes apart.
  int group = 0;

  [[nodiscard]] bool may_share_prefixes() const { return group > 0 && !window; }
};

/// What a recurrent layer keeps of each sequence, on this rank: the last inputs of its convolution,
/// [rows, channels] in the model's dtype, and its memory, fp32 [heads, key_dim, value_dim].
struct StateSpec {
  int rows = 0;
  int channels = 0;
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  /// The columns of StatePools::projected; `gates` has two for each head.
  int projected = 0;
  /// What turns those gates into decays, for a replay.
  TensorView log_rate = {}, decay_bias = {};
};

struct Builder {
  checkpoint::Parameters& parameters;
  Shard shard;
  /// The option, if it was given. Some kinds of RoPE depend on it.
  std::optional<int> max_model_len;

  std::vector<CacheSpec> caches = {};
  std::vector<StateSpec> states = {};
  std::vector<Rope> ropes = {};
  std::vector<LoraSpec> loras = {};
  /// Such as "rms_norm_eps = 1e-05". With the shapes of the tensors, they determine what a model
  /// computes, however its config.json spells that.
  std::vector<std::string> settings = {};

  /// Records a value that changes the results and that no tensor's shape shows, and returns it.
  template <typename Value>
  Value note(std::string_view name, Value value) {
    std::string& line = settings.emplace_back(concat(name, " = "));
    if constexpr (std::is_same_v<Value, bool>) {
      line += value ? "true" : "false";
    } else if constexpr (std::is_floating_point_v<Value>) {
      std::array<char, 32> digits{};  // All of them, which text_of doesn't give.
      line.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    } else {
      line += text_of(value);
    }
    return value;
  }
  template <typename Value>
  std::optional<Value> note(std::string_view name, std::optional<Value> value) {
    if (value) return note(name, *value);
    note(name, "none");
    return std::nullopt;
  }

  /// These give the number by which a Pass finds it.
  int declare(const CacheSpec& cache) {
    caches.push_back(cache);
    return static_cast<int>(caches.size()) - 1;
  }
  int declare(const StateSpec& state) {
    states.push_back(state);
    return static_cast<int>(states.size()) - 1;
  }
  int declare(const Rope& rope) {
    ropes.push_back(rope);
    return static_cast<int>(ropes.size()) - 1;
  }
  int declare(const LoraSpec& lora) {
    loras.push_back(lora);
    return static_cast<int>(loras.size()) - 1;
  }
};

}  // namespace fulmen::layers
