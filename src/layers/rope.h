// The rotary position embedding (RoPE): its settings in config.json, and its tables.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/json.h"
#include "runtime/memory.h"

namespace fulmen::layers {

struct Rope {
  std::vector<float> frequencies;  ///< Radians per position, for each pair of dims.
  double theta = 0;                ///< Their base, before any scaling.
  float magnitude = 1.0F;          ///< Multiplies the cosines and sines.
  bool interleaved = false;
  /// The query at position p is multiplied by 1 + query_growth log(1 + floor(p / trained_context)).
  float query_growth = 0;
  int trained_context = 0;
  /// The most tokens in a sequence: at all, and unless `max_model_len` asks for more.
  int context = 0;
  int usual_context = 0;

  friend bool operator==(const Rope&, const Rope&) = default;
};

/// The unscaled embedding over `dims` dims.
Rope plain_rope(double theta, int dims);

/// What a family makes of the settings.
struct RopeStyle {
  double theta = 10000;  ///< If config.json gives none.
  /// The share of a head that rotates if config.json gives none. Empty where it is always all.
  std::optional<double> partial = std::nullopt;
  bool interleaved = false;
  bool scales_queries = false;  ///< By `llama_4_scaling_beta`.
  bool yarn_is_longrope = false;
};

/// The object with the settings: `rope_scaling`, or else `rope_parameters`.
std::optional<checkpoint::Json> rope_settings(const checkpoint::Json& config);

/// From `settings`, and what they leave out from the top of config.json.
///
/// transformers gives `longrope` and `dynamic` other frequencies once a sequence outgrows the
/// trained context, which no cache survives. Here they follow `max_model_len`, which by default is
/// that context.
Rope read_rope(const checkpoint::Json& config, const std::optional<checkpoint::Json>& settings,
               int head_dim, const RopeStyle& style, std::optional<int> max_model_len);

/// YaRN's growth of the logits with the context's `factor`.
double yarn_mscale(double factor, double rate);

/// fp32, with a row for each position.
struct RopeTables {
  TensorView cos, sin;
  bool interleaved = false;
  std::optional<TensorView> query_scales;  ///< Absent if all are 1.
  runtime::Tensor memory;

  RopeTables(const Rope& rope, int positions, Device device, const Context& context);
  static std::int64_t bytes(const Rope& rope, int positions);
};

}  // namespace fulmen::layers
