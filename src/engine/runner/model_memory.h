// The memory that a model's layers have declared, beside their parameters: caches, states, RoPE
// tables and the arena of activations.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/kv_cache/layout.h"
#include "layers/builder.h"
#include "layers/pass.h"
#include "runtime/memory.h"

namespace fulmen::engine {

/// What a Drafter keeps between passes, in the model's dtype.
struct FeatureBuffers {
  TensorView tapped;    ///< A row for each token of the model's last step.
  TensorView features;  ///< The same.
  TensorView carried;   ///< A row for each sequence, from one pass of the drafter to the next.
};

struct MemoryPlan {
  std::vector<layers::CacheSpec> caches;
  DType cache_dtype = DType::kFloat32;
  int page_size = 0;
  std::vector<layers::StateSpec> states;
  DType state_dtype = DType::kFloat32;  ///< The model's.
  int state_slots = 0;
  /// A draft model's recurrent layers, which come after the model's. Each of so many sequences has
  /// two slots there: one for its own tokens, and one for its drafts.
  std::vector<layers::StateSpec> draft_states;
  int draft_sequences = 0;
  int verified_tokens = 0;  ///< The most in a step with drafts.
  FeatureBuffers features;  ///< Only their shapes.
  std::vector<layers::Rope> ropes;
  int positions = 0;  ///< In a sequence.
  std::int64_t arena_bytes = 0;
  std::int64_t workspace_bytes = 0;  ///< What the queue will lend to the layers.

  /// For `plan_cache`. Narrow layers with the same window lie side by side, and count as one.
  [[nodiscard]] std::vector<std::optional<int>> windows() const;
  /// Of `page_size` tokens in every layer, on this rank.
  [[nodiscard]] std::int64_t page_bytes(const CacheLayout& layout) const;
  /// Of one slot in every recurrent layer.
  [[nodiscard]] std::int64_t state_bytes() const;
  [[nodiscard]] std::int64_t bytes_beside_cache() const;
};

class ModelMemory {
 public:
  /// `pages` is the number for each of the layout's tables.
  ModelMemory(const MemoryPlan& plan, const CacheLayout& layout, int pages, Device device,
              const Context& context);

  /// Frees all but the RoPE tables, which are small and slow to make.
  void release();
  /// Takes that memory again, at other addresses.
  void allocate(const MemoryPlan& plan, const CacheLayout& layout, int pages, Device device);

  /// Each layer's cache, for a step with these page tables, [tables, B, pages], and lengths.
  [[nodiscard]] std::vector<PagedCache> caches(const TensorView& page_tables,
                                               const TensorView& lengths) const;
  /// One beyond those of the KvCache, for the sequences that pad a step.
  [[nodiscard]] int padding_page() const { return padding_page_; }
  [[nodiscard]] std::span<const layers::StatePools> states() const { return states_; }
  [[nodiscard]] std::span<const layers::RopeTables> ropes() const { return ropes_; }
  [[nodiscard]] const FeatureBuffers& features() const { return features_; }
  [[nodiscard]] const TensorView& arena() const { return arena_.view(); }

 private:
  std::vector<int> tables_;        ///< For each layer.
  runtime::Tensor keys_, values_;  ///< [slots, pages, page_size, the most that a layer keeps]
  int padding_page_ = 0;
  std::vector<PagedCache> caches_;
  std::vector<runtime::Tensor> pools_;
  FeatureBuffers features_;
  std::vector<layers::StatePools> states_;
  std::vector<layers::RopeTables> ropes_;
  runtime::Tensor arena_;
};

}  // namespace fulmen::engine
