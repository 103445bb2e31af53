// Finds decoding sequences that start with the same pages, as the samples of one prompt and the
// conversations of one agent do. Attention then reads those pages once for all of them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/kv_cache/layout.h"
#include "engine/step.h"
#include "layers/builder.h"

namespace fulmen::engine {

/// Neighbouring chunks, and how many pages at their start are the same. A chunk alone shares none.
struct SharingRun {
  int chunks = 1;
  int pages = 0;
};

class PrefixSharing {
 public:
  /// Never shares.
  PrefixSharing() = default;
  PrefixSharing(std::span<const layers::CacheSpec> caches, const CacheLayout& layout, int page_size,
                DType cache_dtype);

  /// Runs that cover the chunks; none unless all are decode steps, and sharing pays.
  [[nodiscard]] std::vector<SharingRun> find(std::span<const Chunk> chunks) const;

 private:
  [[nodiscard]] int common_pages(const Chunk& a, const Chunk& b) const;

  std::vector<int> tables_;  ///< Those without a window.
  int page_size_ = 1;
  int longest_run_ = 1;
  std::int64_t page_bytes_ = 0;  ///< In one layer.
};

}  // namespace fulmen::engine
