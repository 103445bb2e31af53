#include "engine/runner/model_memory.h"

#include <algorithm>
#include <map>

#include "core/views.h"

namespace fulmen::engine {
namespace {

/// The elements of a token.
struct Widths {
  int keys = 0;
  int values = 0;
};

Widths widths_of(const layers::CacheSpec& cache) {
  return {cache.heads * cache.key_dim, cache.is_latent ? 0 : cache.heads * cache.value_dim};
}

/// Any layer may get any page, so a slot suits the widest. Narrower layers share one.
struct Packing {
  struct Place {
    int unit;
    Widths offsets;
  };

  Widths slot;
  std::vector<Place> places;                ///< For each layer.
  std::vector<std::optional<int>> windows;  ///< For each unit.

  explicit Packing(const std::vector<layers::CacheSpec>& caches) {
    for (const layers::CacheSpec& cache : caches) {
      slot = {std::max(slot.keys, widths_of(cache).keys),
              std::max(slot.values, widths_of(cache).values)};
    }
    std::map<std::optional<int>, Place> next;
    for (const layers::CacheSpec& cache : caches) {
      const Widths own = widths_of(cache);
      Place& place = next.try_emplace(cache.window, Place{0, slot}).first->second;
      if (place.offsets.keys + own.keys > slot.keys ||
          place.offsets.values + own.values > slot.values) {
        place = {static_cast<int>(windows.size()), {}};
        windows.push_back(cache.window);
      }
      places.push_back(place);
      place.offsets = {place.offsets.keys + own.keys, place.offsets.values + own.values};
    }
  }
};

/// [pages, page_size, heads, dims]
TensorView pool_in(const runtime::Tensor& slots, int slot, int offset, int heads, int dims) {
  return split_last(slice(select(slots.view(), slot), 2, offset, std::int64_t{heads} * dims), dims);
}

std::int64_t slot_bytes(const std::vector<layers::StateSpec>& states, DType dtype) {
  std::int64_t bytes = 0;
  for (const layers::StateSpec& state : states) {
    bytes += std::int64_t{state.rows} * state.channels * size_of(dtype) +
             std::int64_t{state.heads} * state.key_dim * state.value_dim * size_of(DType::kFloat32);
  }
  return bytes;
}

}  // namespace

std::vector<std::optional<int>> MemoryPlan::windows() const { return Packing(caches).windows; }

std::int64_t MemoryPlan::page_bytes(const CacheLayout& layout) const {
  const Widths widths = Packing(caches).slot;
  return std::int64_t{page_size} * layout.slots * layout.tables() * (widths.keys + widths.values) *
         size_of(cache_dtype);
}

std::int64_t MemoryPlan::state_bytes() const { return slot_bytes(states, state_dtype); }

std::int64_t MemoryPlan::bytes_beside_cache() const {
  std::int64_t bytes = arena_bytes + workspace_bytes + state_slots * state_bytes() +
                       slot_bytes(draft_states, state_dtype) * 2 * draft_sequences;
  for (const layers::StateSpec& state : states) {
    bytes +=
        std::int64_t{verified_tokens} * ((state.projected + state.channels) * size_of(state_dtype) +
                                         2 * state.heads * size_of(DType::kFloat32));
  }
  for (const TensorView& each : {features.tapped, features.features, features.carried}) {
    bytes += each.shape[0] * each.shape[1] * size_of(state_dtype);
  }
  for (const layers::Rope& rope : ropes) bytes += layers::RopeTables::bytes(rope, positions);
  return bytes;
}

ModelMemory::ModelMemory(const MemoryPlan& plan, const CacheLayout& layout, int pages,
                         Device device, const Context& context) {
  for (const layers::Rope& rope : plan.ropes) {
    ropes_.emplace_back(rope, plan.positions, device, context);
  }
  allocate(plan, layout, pages, device);
}

void ModelMemory::release() {
  tables_.clear();
  caches_.clear();
  states_.clear();
  pools_.clear();
  for (runtime::Tensor* tensor : {&keys_, &values_, &arena_}) *tensor = {};
}

void ModelMemory::allocate(const MemoryPlan& plan, const CacheLayout& layout, int pages,
                           Device device) {
  release();
  arena_ = {DType::kUInt8, {plan.arena_bytes}, device};
  const auto pool = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return pools_.emplace_back(dtype, shape, device).view();
  };
  const auto add_states = [&](const layers::StateSpec& state, int slots, int tokens) {
    states_.push_back({pool(plan.state_dtype, {slots, state.rows, state.channels}),
                       pool(DType::kFloat32, {slots, state.heads, state.key_dim, state.value_dim}),
                       pool(plan.state_dtype, {tokens, state.projected}),
                       pool(plan.state_dtype, {tokens, state.channels}),
                       pool(DType::kFloat32, {tokens, std::int64_t{2} * state.heads})});
  };
  for (const layers::StateSpec& state : plan.states)
    add_states(state, plan.state_slots, plan.verified_tokens);
  for (const layers::StateSpec& state : plan.draft_states)
    add_states(state, 2 * plan.draft_sequences, 0);
  const auto like = [&](const TensorView& outline) {
    return pool(plan.state_dtype, {outline.shape[0], outline.shape[1]});
  };
  features_ = {like(plan.features.tapped), like(plan.features.features),
               like(plan.features.carried)};
  const Packing packing(plan.caches);
  const Widths widths = packing.slot;
  padding_page_ = pages * layout.tables();
  const std::int64_t all_pages = std::int64_t{padding_page_} + 1;
  keys_ = {plan.cache_dtype, {layout.slots, all_pages, plan.page_size, widths.keys}, device};
  values_ = {plan.cache_dtype, {layout.slots, all_pages, plan.page_size, widths.values}, device};
  for (std::size_t i = 0; i < plan.caches.size(); ++i) {
    const layers::CacheSpec& spec = plan.caches[i];
    const auto [unit, offsets] = packing.places[i];
    const auto [table, slot] = layout.places[unit];
    tables_.push_back(table);
    PagedCache& cache = caches_.emplace_back();
    cache.k_pages = pool_in(keys_, slot, offsets.keys, spec.heads, spec.key_dim);
    cache.v_pages = spec.is_latent
                        ? slice(cache.k_pages, 3, 0, spec.value_dim)
                        : pool_in(values_, slot, offsets.values, spec.heads, spec.value_dim);
  }
}

std::vector<PagedCache> ModelMemory::caches(const TensorView& page_tables,
                                            const TensorView& lengths) const {
  std::vector<PagedCache> caches = caches_;
  for (std::size_t i = 0; i < caches.size(); ++i) {
    caches[i].page_table = select(page_tables, tables_[i]);
    caches[i].lengths = lengths;
  }
  return caches;
}

}  // namespace fulmen::engine
