#include "engine/model_memory.h"

#include <algorithm>

#include "core/views.h"

namespace fulmen::engine {
namespace {

/// The elements of a token in one slot. Any layer may get any page, so it suits the widest.
struct SlotWidths {
  int keys = 0;
  int values = 0;

  explicit SlotWidths(const std::vector<layers::CacheSpec>& caches) {
    for (const layers::CacheSpec& cache : caches) {
      keys = std::max(keys, cache.heads * cache.key_dim);
      if (!cache.is_latent) values = std::max(values, cache.heads * cache.value_dim);
    }
  }
};

/// [pages, page_size, heads, dims]
TensorView pool_in(const runtime::Tensor& slots, int slot, int heads, int dims) {
  return split_last(slice(select(slots.view(), slot), 2, 0, std::int64_t{heads} * dims), dims);
}

}  // namespace

std::int64_t MemoryPlan::page_bytes(const CacheLayout& layout) const {
  const SlotWidths widths(caches);
  return std::int64_t{page_size} * layout.slots * layout.tables() * (widths.keys + widths.values) *
         size_of(cache_dtype);
}

std::int64_t MemoryPlan::bytes_beside_cache() const {
  std::int64_t bytes = arena_bytes + workspace_bytes;
  for (const layers::Rope& rope : ropes) bytes += layers::RopeTables::bytes(rope, positions);
  return bytes;
}

ModelMemory::ModelMemory(const MemoryPlan& plan, const CacheLayout& layout, int pages,
                         Device device, const Context& context)
    : places_(layout.places), arena_(DType::kUInt8, {plan.arena_bytes}, device) {
  for (const layers::Rope& rope : plan.ropes) {
    ropes_.emplace_back(rope, plan.positions, device, context);
  }
  const SlotWidths widths(plan.caches);
  const std::int64_t all_pages = std::int64_t{pages} * layout.tables();
  keys_ = {plan.cache_dtype, {layout.slots, all_pages, plan.page_size, widths.keys}, device};
  values_ = {plan.cache_dtype, {layout.slots, all_pages, plan.page_size, widths.values}, device};
  for (std::size_t i = 0; i < places_.size(); ++i) {
    const layers::CacheSpec& spec = plan.caches[i];
    PagedCache& cache = caches_.emplace_back();
    cache.k_pages = pool_in(keys_, places_[i].slot, spec.heads, spec.key_dim);
    cache.v_pages = spec.is_latent ? slice(cache.k_pages, 3, 0, spec.value_dim)
                                   : pool_in(values_, places_[i].slot, spec.heads, spec.value_dim);
  }
}

std::span<const PagedCache> ModelMemory::caches(const TensorView& page_tables,
                                                const TensorView& lengths) {
  for (std::size_t i = 0; i < caches_.size(); ++i) {
    caches_[i].page_table = select(page_tables, places_[i].table);
    caches_[i].lengths = lengths;
  }
  return caches_;
}

}  // namespace fulmen::engine
