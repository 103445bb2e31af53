// What a linear layer tells the engine about the adapters that it can take, and gets in return.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/slice.h"
#include "ops/layers/lora.h"

namespace fulmen::layers {

/// Neighbouring outputs of a layer that all come from one module of the checkpoint.
struct LoraSegment {
  std::string module;
  int outputs = 0;  ///< The whole module's, whatever a rank holds of it.
  int inputs = 0;
  std::vector<checkpoint::Slice> rows;  ///< Only their rows count.
};

struct LoraSpec {
  std::vector<LoraSegment> segments;
  checkpoint::Range inputs;  ///< This rank's.
};

/// A step's adapters.
struct LoraBatch {
  TensorView tiles;  ///< As in ops::add_lora.
  /// In the order in which they were declared. One of rank 0 has no adapter in any slot.
  std::span<const ops::LoraWeights> layers;
};

}  // namespace fulmen::layers
