// The rotary position embedding.
#pragma once

#include <vector>

#include "checkpoint/json.h"
#include "runtime/memory.h"

namespace fulmen::models {

struct Rope {
  std::vector<float> frequencies;  ///< Radians per position, for each pair of dims.
  float magnitude = 1.0F;          ///< Multiplies the cosines and sines.
  bool interleaved = false;
};

/// The unscaled embedding over `dims` dims.
Rope plain_rope(double theta, int dims);

/// From `rope_scaling` or `rope_parameters`. Scaling may lengthen `context`.
Rope read_rope(const checkpoint::Json& config, int head_dim, double usual_theta, int& context);

/// fp32 [2, positions, pairs]: the cosines, and then the sines.
runtime::Tensor rope_tables(const Rope& rope, int positions, Device device, const Context& context);

}  // namespace fulmen::models
