// How the layers share one pool of pages.
//
// A page holds some tokens of `slots` layers. Layers that share pages also share a page table, and
// every table draws on the same pool, so a page that falls behind one table's window can serve any
// other. A model without windows has one table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

namespace fulmen::engine {

inline constexpr int kNoWindow = std::numeric_limits<int>::max();
/// Each table is copied to the device in every step. With too few, layers that have a window must
/// fill up the table of those that don't, and keep all their keys.
inline constexpr int kMaxTables = 12;

struct CacheLayout {
  struct Place {
    int table = 0;
    int slot = 0;
  };

  std::vector<Place> places;  ///< For each layer.
  /// For each table, the most keys that a query of its layers sees, its own among them.
  std::vector<int> windows{kNoWindow};
  int slots = 0;

  [[nodiscard]] int tables() const { return static_cast<int>(windows.size()); }
  /// Those without a window, which come first.
  [[nodiscard]] int full_tables() const {
    return static_cast<int>(std::ranges::count(windows, kNoWindow));
  }
};

/// The layout in which a sequence of `max_model_len` tokens takes the least memory.
CacheLayout plan_cache(std::span<const std::optional<int>> layer_windows, int max_model_len);

/// The most tokens that one sequence can have, in a pool with `pages` pages for each table.
std::int64_t cache_capacity(const CacheLayout& layout, int pages, int page_size);

/// The most pages over which one query's window can lie.
inline std::int64_t pages_under(int window, int page_size) {
  return (std::int64_t{window} + page_size - 2) / page_size + 1;
}

}  // namespace fulmen::engine
