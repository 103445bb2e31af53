#include "engine/kv_cache/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels/portable.h"

namespace fulmen::engine {
namespace {

/// A layer may lie in any table whose window is at least its own. So the layers are taken widest
/// first, and a table has the window of its first.
CacheLayout layout_with(int slots, std::span<const int> windows) {
  std::vector<int> layers(windows.size());
  std::iota(layers.begin(), layers.end(), 0);
  std::ranges::stable_sort(layers, std::greater(), [windows](int layer) { return windows[layer]; });
  CacheLayout layout{std::vector<CacheLayout::Place>(windows.size()), {}, slots};
  for (int i = 0; i < std::ssize(layers); ++i) {
    if (i % slots == 0) layout.windows.push_back(windows[layers[i]]);
    layout.places[layers[i]] = {i / slots, i % slots};
  }
  return layout;
}

std::int64_t keys_kept(const CacheLayout& layout, int length) {
  std::int64_t keys = 0;
  for (const int window : layout.windows) keys += std::min(window, length);
  return keys * layout.slots;
}

}  // namespace

CacheLayout plan_cache(std::span<const std::optional<int>> layer_windows, int max_model_len) {
  std::vector<int> windows;
  for (const std::optional<int> window : layer_windows) {
    windows.push_back(window && *window < max_model_len ? *window : kNoWindow);
  }
  const auto layers = static_cast<int>(windows.size());
  CacheLayout best = layout_with(layers, windows);
  for (int slots = layers - 1; slots >= kernels::ceil_div(layers, kMaxTables); --slots) {
    const CacheLayout layout = layout_with(slots, windows);
    if (keys_kept(layout, max_model_len) < keys_kept(best, max_model_len)) best = layout;
  }
  return best;
}

std::int64_t cache_capacity(const CacheLayout& layout, int pages, int page_size) {
  // The tables grow alike, and each stops at its window. The narrowest is the last.
  std::int64_t left = std::int64_t{pages} * layout.tables();
  for (int growing = layout.tables(); growing > 0; --growing) {
    const std::int64_t full = pages_under(layout.windows[growing - 1], page_size);
    if (full * growing > left) return left / growing * page_size;
    left -= full;
  }
  return kNoWindow;
}

}  // namespace fulmen::engine
