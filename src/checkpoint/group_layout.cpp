#include "checkpoint/group_layout.h"

#include <algorithm>
#include <iterator>

#include "kernels/integers.h"

namespace fulmen::checkpoint {

GroupLayout lay_out_groups(const std::vector<std::vector<int>>& matrices) {
  using kernels::integers::kLeastGroup;
  const auto inputs = static_cast<int>(matrices.front().size());
  std::vector<std::vector<int>> counts;
  int all_counts = 0;
  bool has_whole_rows = true;
  for (const std::vector<int>& groups : matrices) {
    std::vector<int>& own = counts.emplace_back(std::ranges::max(groups) + 1);
    for (const int group : groups) ++own[group];
    for (const int count : own) all_counts |= count;
    has_whole_rows &= own.back() == inputs;
  }
  // The lowest bit is the largest power of two that divides them all.
  const int size = has_whole_rows ? kernels::round_up(inputs, kLeastGroup)
                                  : std::max(all_counts & -all_counts, kLeastGroup);

  GroupLayout layout;
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    GroupLayout::Matrix& matrix = layout.matrices.emplace_back();
    std::vector<int> next;
    for (const int count : counts[i]) {
      const auto group = static_cast<int>(next.size());
      next.push_back(static_cast<int>(matrix.groups.size()) * size);
      matrix.groups.insert(matrix.groups.end(), kernels::ceil_div(count, size), group);
    }
    for (const int group : matrices[i]) {
      layout.is_in_place &= next[group] == std::ssize(matrix.places);
      matrix.places.push_back(next[group]++);
    }
    layout.columns = std::max(layout.columns, static_cast<int>(matrix.groups.size()) * size);
  }
  layout.is_in_place &= layout.columns == inputs;
  for (GroupLayout::Matrix& matrix : layout.matrices) matrix.groups.resize(layout.columns / size);
  return layout;
}

}  // namespace fulmen::checkpoint
