#include "engine/lora/slots.h"

#include <algorithm>
#include <array>
#include <utility>

#include "checkpoint/peft.h"
#include "ops/layers/copy.h"

namespace fulmen::engine {

using kernels::LoraTile;

LoraSlots::LoraSlots(std::shared_ptr<const LoraPlan> plan, Device device, Context context,
                     Ranks* ranks)
    : plan_(std::move(plan)), context_(std::move(context)), ranks_(ranks) {
  if (plan_ == nullptr) return;
  layers_ = plan_->layers;
  ids_.resize(plan_->slots);
  std::int64_t words = 0;
  for (const ops::LoraWeights& layer : layers_) {
    words += std::int64_t{ops::kLoraTermWords} * layer.shape.segments;
  }
  weights_ = {plan_->dtype, {plan_->bytes() / size_of(plan_->dtype)}, device};
  terms_ = {DType::kInt32, {plan_->slots, words}, device};

  std::int64_t elements = words = 0;
  for (ops::LoraWeights& layer : layers_) {
    const std::int64_t size = plan_->slots * layer.shape.elements();
    layer.rank = 0;
    layer.weights = split_first(slice(weights_.view(), 0, elements, size), plan_->slots);
    layer.terms =
        slice(terms_.view(), 1, words, std::int64_t{ops::kLoraTermWords} * layer.shape.segments);
    elements += size;
    words += layer.terms.shape[1];
  }
}

int LoraSlots::count_tiles(std::span<const Chunk> chunks) const {
  if (plan_ == nullptr) return 0;
  int tokens = 0;
  bool has_adapter = false;
  for (const Chunk& chunk : chunks) {
    tokens += chunk.end - chunk.begin;
    has_adapter = has_adapter || chunk.sequence->adapter != nullptr;
  }
  // Each slot, and the base model, may end in a tile with one token.
  const int groups = std::min(tokens, plan_->slots + 1);
  return has_adapter ? groups + (tokens - groups) / LoraTile::kTokens : 0;
}

void LoraSlots::write_tiles(std::span<const Chunk> chunks, const TensorView& tiles) const {
  const std::span all(static_cast<LoraTile*>(tiles.data), tiles.shape[0]);
  if (all.empty()) return;
  for (LoraTile& tile : all) {
    tile.slot = kernels::kNoAdapter;
    std::ranges::fill(tile.tokens, -1);
  }
  struct Open {
    LoraTile* tile = nullptr;
    int count = LoraTile::kTokens;
  };
  std::vector<Open> open(plan_->slots + 1);
  LoraTile* next = all.data();
  int token = 0;
  for (const Chunk& chunk : chunks) {
    const int slot = chunk.sequence->adapter_slot;
    Open& own = open[slot + 1];
    for (int position = chunk.begin; position < chunk.end; ++position) {
      if (own.count == LoraTile::kTokens) own = {next++, 0};
      own.tile->slot = slot;
      own.tile->tokens[own.count++] = token++;
    }
  }
}

int LoraSlots::find_missing(std::span<const Chunk> chunks) {
  missing_.clear();
  if (plan_ == nullptr) return 0;
  for (const Chunk& chunk : chunks) {
    const Sequence& sequence = *chunk.sequence;
    if (sequence.adapter == nullptr) continue;
    if (std::exchange(ids_[sequence.adapter_slot], sequence.adapter->id) != sequence.adapter->id) {
      missing_.push_back(&sequence);
    }
  }
  return static_cast<int>(missing_.size());
}

/// The other ranks get the weights from the first: their hosts may lack the files, or have others.
void LoraSlots::load_missing(int count) {
  for (int i = 0; i < count; ++i) {
    if (ranks_ == nullptr) {
      fill(missing_[i]->adapter_slot, missing_[i]->adapter->weights);
      continue;
    }
    const bool leads = ranks_->rank() == 0;
    AdapterWeights weights = leads ? missing_[i]->adapter->weights : AdapterWeights{};
    std::array<std::int64_t, 2> slot_and_bytes{leads ? missing_[i]->adapter_slot : 0,
                                               std::ssize(weights.matrices)};
    ranks_->broadcast(std::as_writable_bytes(std::span(slot_and_bytes)));
    weights.entries.resize(plan_->modules.size());
    weights.matrices.resize(slot_and_bytes[1]);
    ranks_->broadcast(std::as_writable_bytes(std::span(weights.entries)));
    ranks_->broadcast(weights.matrices);
    fill(static_cast<int>(slot_and_bytes[0]), weights);
  }
}

std::optional<layers::LoraBatch> LoraSlots::batch(const TensorView& tiles) const {
  return tiles.shape[0] > 0 ? std::optional(layers::LoraBatch{tiles, layers_}) : std::nullopt;
}

/// Writes a matrix densely, from element `offset` of a vector on.
void LoraSlots::upload(const TensorView& from, const TensorView& to, std::int64_t offset) const {
  const TensorView run = slice(to, 0, offset, from.shape[0] * from.shape[1]);
  if (from.strides[0] == from.shape[1]) return ops::copy(merge_last(from), run, context_);
  ops::copy(from, split_first(run, from.shape[0]), context_);
}

void LoraSlots::fill(int slot, const AdapterWeights& weights) {
  std::vector<kernels::LoraTerm> terms;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const layers::LoraSpec& spec = plan_->specs[i];
    ops::LoraWeights& layer = layers_[i];
    const TensorView room = select(layer.weights, slot);
    for (int index = 0; index < layer.shape.segments; ++index) {
      const layers::LoraSegment& segment = spec.segments[index];
      const LoraPlan::Module& module =
          plan_->modules.find(checkpoint::canonical_name(segment.module))->second;
      const int rank = terms.emplace_back(weights.entries[module.index].term).rank;
      if (rank == 0) continue;
      if (rank > layer.rank) {
        layer.rank = rank;
        ++version_;
      }
      upload(slice(weights.a(module, plan_->dtype), 1, spec.inputs.begin, spec.inputs.size()), room,
             layer.shape.a_offset(index));
      std::int64_t offset = layer.shape.b_offset(index);
      for (const checkpoint::Slice& run : segment.rows) {
        const TensorView b =
            every_nth(weights.b(module, plan_->dtype), run.first_row, run.row_step);
        upload(first_rows(b, run.row_count), room, offset);
        offset += std::int64_t{run.row_count} * rank;
      }
    }
  }
  const TensorView own = select(terms_.view(), slot);
  ops::copy(checkpoint::dense_view(terms.data(), DType::kInt32, {own.shape[0]}), own, context_);
}

}  // namespace fulmen::engine
