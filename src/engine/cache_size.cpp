#include "engine/cache_size.h"

#include <algorithm>

#include "core/text.h"

namespace fulmen::engine {
namespace {

using checkpoint::kLargestSize;

/// So that a few pages asked for by number still serve several sequences and snapshots.
constexpr int kLeastStateSlots = 8;

/// A quarter of the free memory; or more, up to nine tenths, if one full context needs it.
std::int64_t usual_cpu_pages(const Setup& setup, std::int64_t one_context) {
  const std::int64_t all = runtime::free_memory(Device::cpu()) / setup.info.page_bytes;
  return std::max(all / 4, std::min(one_context, all * 9 / 10));
}

/// What the weights and activations leave of the engine's share, as far as that is free.
std::int64_t usual_gpu_pages(const Setup& setup, const EngineOptions& options) {
  constexpr std::int64_t kWorkspaceAndGraphs = std::int64_t{1} << 30;
  const EngineInfo& info = setup.info;
  const auto share = static_cast<std::int64_t>(
      static_cast<double>(runtime::gpu_memory(info.device)) * options.gpu_memory_utilization);
  const std::int64_t room =
      std::min(share - info.weight_bytes, runtime::free_memory(info.device) - kWorkspaceAndGraphs);
  const std::int64_t adapters = setup.lora ? setup.lora->bytes() : 0;
  return (room - setup.memory.bytes_beside_cache() - adapters) / info.page_bytes;
}

std::int64_t pages_in_budget(const Setup& setup, const EngineOptions& options,
                             std::int64_t one_context) {
  const EngineInfo& info = setup.info;
  if (const std::optional<std::int64_t> bytes = options.kv_cache_memory_bytes) {
    if (*bytes >= info.page_bytes) return *bytes / info.page_bytes;
    refuse("kv_cache_memory_bytes is ", *bytes, "; expected at least one page, ", info.page_bytes);
  }
  const bool on_cpu = info.device == Device::cpu();
  const std::int64_t pages =
      on_cpu ? usual_cpu_pages(setup, one_context) : usual_gpu_pages(setup, options);
  if (pages >= 1) return pages;
  throw Error(Error::Kind::kDevice,
              concat("the weights leave no memory on ", info.device, " for the key/value cache; ",
                     on_cpu ? "" : "raise gpu_memory_utilization, or ",
                     "set kv_cache_memory_bytes to run all the same"));
}

/// As many as `bytes` hold, up to one for each sequence and three for its snapshots.
int state_slots(const Setup& setup, const EngineOptions& options, std::int64_t bytes) {
  if (setup.memory.states.empty()) return 0;
  const int most = options.max_num_seqs * (options.enable_prefix_caching ? 4 : 1);
  return static_cast<int>(std::clamp<std::int64_t>(bytes / setup.memory.state_bytes(), 1, most));
}

}  // namespace

void size_cache(const EngineOptions& options, Setup& setup) {
  EngineInfo& info = setup.info;
  MemoryPlan& memory = setup.memory;
  if (options.num_gpu_blocks_override) {
    info.pages = *options.num_gpu_blocks_override;
    const std::int64_t least = kLeastStateSlots * memory.state_bytes();
    memory.state_slots = state_slots(setup, options, std::max(info.pages * info.page_bytes, least));
    return;
  }
  const std::int64_t one_context = kernels::ceil_div(info.max_model_len, options.block_size);
  std::int64_t bytes = pages_in_budget(setup, options, one_context) * info.page_bytes;
  memory.state_slots = state_slots(setup, options, bytes / 2);
  if (const std::int64_t least = memory.state_bytes() + info.page_bytes; bytes < least) {
    refuse("the cache has ", bytes, " bytes; expected kv_cache_memory_bytes of at least ", least,
           ", for one recurrent state and one page");
  }
  bytes -= memory.state_slots * memory.state_bytes();
  const std::int64_t most =
      options.kv_cache_memory_bytes ? kLargestSize : one_context * options.max_num_seqs;
  info.pages =
      static_cast<int>(std::min<std::int64_t>({bytes / info.page_bytes, most, kLargestSize}));
}

}  // namespace fulmen::engine
