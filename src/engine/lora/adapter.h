// An adapter on the host, and the layers of a model that one may change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/names.h"
#include "fulmen/engine.h"
#include "layers/builder.h"
#include "layers/lora.h"

namespace fulmen {
namespace engine {

/// What a model's layers have declared, and the room that the options give them.
struct LoraPlan {
  struct Module {
    int index = 0;  ///< The same on every rank.
    int outputs = 0;
    int inputs = 0;
  };

  std::vector<layers::LoraSpec> specs;
  /// For each of those, at the highest rank and with no memory: what a dry pass needs.
  std::vector<ops::LoraWeights> layers;
  std::map<std::string, Module, std::less<>> modules;  ///< By checkpoint::canonical_name.
  /// Layers that the model has no use for, whose adapters are left out.
  checkpoint::NamePrefixes skipped;
  int slots = 0;
  int max_rank = 0;
  DType dtype = DType::kFloat32;
  bool dummy_weights = false;

  /// Of all the slots, on this rank.
  [[nodiscard]] std::int64_t bytes() const;
};

/// Null without `enable_lora`.
std::shared_ptr<const LoraPlan> plan_lora(const EngineOptions& options,
                                          const layers::Builder& model);

/// Whole matrices, in the model's dtype, in two runs of bytes that can be sent to another rank.
struct AdapterWeights {
  struct Entry {
    kernels::LoraTerm term;
    std::int64_t offset = 0;  ///< In bytes, of A, which B follows.
  };

  std::vector<Entry> entries;  ///< For each of the plan's modules.
  std::vector<std::byte> matrices;

  /// [rank, inputs] and [outputs, rank].
  [[nodiscard]] TensorView a(const LoraPlan::Module& module, DType dtype) const;
  [[nodiscard]] TensorView b(const LoraPlan::Module& module, DType dtype) const;
};

/// Gives `known` back, if it has the same weights.
std::shared_ptr<const LoraAdapter> read_adapter(const std::filesystem::path& folder,
                                                const std::shared_ptr<const LoraPlan>& plan,
                                                const std::shared_ptr<const LoraAdapter>& known);

}  // namespace engine

struct LoraAdapter {
  std::uint64_t id = 0;  ///< No other in this process has had it, and none has 0.
  std::shared_ptr<const engine::LoraPlan> plan;
  engine::AdapterWeights weights;
};

}  // namespace fulmen
