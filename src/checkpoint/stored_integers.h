// Layers of integers in groups, as AWQ, GPTQ and compressed-tensors store them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/stored_linear.h"

namespace fulmen::checkpoint {

/// Empty unless the layer `name` has such tensors.
std::optional<StoredLinear> declare_integers(Parameters& parameters, const std::string& name,
                                             int outputs, int inputs);

/// As `join_weights`, for parts of one format that `declare_integers` gave. Loading repacks them.
Weight join_integers(Parameters& parameters, const std::vector<StoredLinear>& parts, Range columns);

}  // namespace fulmen::checkpoint
