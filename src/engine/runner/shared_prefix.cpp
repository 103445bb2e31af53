#include "engine/runner/shared_prefix.h"

#include <algorithm>

namespace fulmen::engine {
namespace {

/// Paged attention spreads the keys of up to this many rows over the whole GPU.
constexpr int kMostRows = 128;
/// Sharing costs each layer three more launches, in whose time L2 delivers about this much.
constexpr std::int64_t kLeastSavedBytes = 96 << 20;

}  // namespace

PrefixSharing::PrefixSharing(std::span<const layers::CacheSpec> caches, const CacheLayout& layout,
                             int page_size, DType cache_dtype)
    : page_size_(page_size) {
  const auto cache = std::ranges::find_if(caches, &layers::CacheSpec::may_share_prefixes);
  if (cache == caches.end()) return;
  longest_run_ = kMostRows / cache->group;
  page_bytes_ = std::int64_t{page_size} * cache->heads * (cache->key_dim + cache->value_dim) *
                size_of(cache_dtype);
  for (int table = 0; table < layout.tables(); ++table) {
    if (layout.windows[table] == kNoWindow) tables_.push_back(table);
  }
}

int PrefixSharing::common_pages(const Chunk& a, const Chunk& b) const {
  int count = std::min(a.begin, b.begin) / page_size_;
  for (const int table : tables_) {
    const std::span pages = a.pages(table).first(count);
    count = static_cast<int>(std::ranges::mismatch(pages, b.pages(table)).in1 - pages.begin());
  }
  return count;
}

std::vector<SharingRun> PrefixSharing::find(std::span<const Chunk> chunks) const {
  const auto decodes = [](const Chunk& chunk) { return chunk.end == chunk.begin + 1; };
  if (longest_run_ < 2 || !std::ranges::all_of(chunks, decodes)) return {};
  std::vector<SharingRun> runs(1);
  std::int64_t saved_pages = 0;
  for (std::size_t i = 1; i < chunks.size(); ++i) {
    SharingRun& run = runs.back();
    int pages = run.chunks < longest_run_ ? common_pages(chunks[i - 1], chunks[i]) : 0;
    if (run.chunks > 1) pages = std::min(pages, run.pages);
    // A chunk that shares less than the others may cost the run more than it brings.
    const int gain = run.chunks * pages - (run.chunks - 1) * run.pages;
    if (gain > 0) {
      run = {run.chunks + 1, pages};
      saved_pages += gain;
    } else {
      runs.emplace_back();
    }
  }
  if (saved_pages * page_bytes_ < kLeastSavedBytes) runs.clear();
  return runs;
}

}  // namespace fulmen::engine
