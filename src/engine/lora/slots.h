// The adapters on the model's device, and a step's tiles, which say which token has which.
//
// A slot is filled in the order of the queue, so a step that is still running keeps what it had.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/lora/adapter.h"
#include "engine/step.h"
#include "runtime/memory.h"

namespace fulmen::engine {

class LoraSlots {
 public:
  /// With a null plan, no step has tiles. `ranks` is null for a single one.
  LoraSlots(std::shared_ptr<const LoraPlan> plan, Device device, Context context, Ranks* ranks);

  /// 0 if no chunk has an adapter. Otherwise it follows from the tokens alone, as a graph needs.
  [[nodiscard]] int count_tiles(std::span<const Chunk> chunks) const;
  /// `tiles` is on the host.
  void write_tiles(std::span<const Chunk> chunks, const TensorView& tiles) const;

  /// On the first rank, notes the chunks' adapters that are not yet in their slots, and counts
  /// them.
  int find_missing(std::span<const Chunk> chunks);
  /// On every rank, queues the copies of that many.
  void load_missing(int count);

  /// Absent if there are no tiles.
  [[nodiscard]] std::optional<layers::LoraBatch> batch(const TensorView& tiles) const;
  /// Launches cover the layers and ranks that any adapter so far has had. This counts the changes.
  [[nodiscard]] int version() const { return version_; }

 private:
  void fill(int slot, const AdapterWeights& weights);
  void upload(const TensorView& from, const TensorView& to, std::int64_t offset) const;

  std::shared_ptr<const LoraPlan> plan_;
  Context context_;
  Ranks* ranks_;
  runtime::Tensor weights_, terms_;
  std::vector<ops::LoraWeights> layers_;
  std::vector<std::uint64_t> ids_;  ///< Of each slot's adapter.
  std::vector<const Sequence*> missing_;
  int version_ = 0;
};

}  // namespace fulmen::engine
