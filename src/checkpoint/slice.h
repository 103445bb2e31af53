// Part of a checkpoint's tensor, by name and by index. It points to no memory.
#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"
#include "core/views.h"
#include "kernels/sequence.h"

namespace fulmen::checkpoint {

using kernels::Range;
using Shape = std::vector<std::int64_t>;

inline Extents shape_of(const TensorView& tensor) {
  return Extents(tensor.shape).first(tensor.rank);
}

inline std::int64_t count_elements(Extents shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

/// Densely packed, on the host.
inline TensorView dense_view(const void* data, DType dtype, const Shape& shape) {
  TensorView view{const_cast<void*>(data), dtype, Device::cpu(), static_cast<int>(shape.size())};
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= shape[axis--]) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
  }
  return view;
}

/// A matrix. A vector is one column, and a third axis counts as part of the second.
struct Slice {
  std::string name;
  DType dtype = DType::kFloat32;
  int row_count = 0;
  Range column_range;
  std::optional<int> index = std::nullopt;  ///< In a stacked tensor.
  bool is_transposed = false;
  int first_row = 0;
  int row_step = 1;

  /// These two come before any cut.
  [[nodiscard]] Slice at(int expert) const {
    Slice part = *this;
    part.index = expert;
    return part;
  }
  [[nodiscard]] Slice transposed() const {
    return {name, dtype, column_range.size(), {0, row_count}, index, true};
  }

  /// The rows `first`, `first + step` and so on, and of those the range.
  [[nodiscard]] Slice rows(Range range, int first = 0, int step = 1) const {
    Slice part = *this;
    part.first_row += (first + range.begin * step) * row_step;
    part.row_step *= step;
    part.row_count = range.size();
    return part;
  }
  [[nodiscard]] Slice columns(Range range) const {
    Slice part = *this;
    part.column_range = {column_range.begin + range.begin, column_range.begin + range.end};
    return part;
  }

  /// Where it lies in the named tensor.
  [[nodiscard]] TensorView in(TensorView tensor) const {
    if (index) tensor = select(tensor, *index);
    if (tensor.rank == 1) tensor = one_by_one(tensor);
    if (tensor.rank == 3) tensor = merge_last(tensor);
    if (is_transposed) tensor = swap_axes(tensor);
    tensor = first_rows(every_nth(tensor, first_row, row_step), row_count);
    return slice(tensor, 1, column_range.begin, column_range.size());
  }
};

}  // namespace fulmen::checkpoint
