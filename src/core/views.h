// Views of parts of other views. The arguments are not checked.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "fulmen/tensor.h"

namespace fulmen {

/// `count` indices of `axis`, from `first` on.
inline TensorView slice(TensorView view, int axis, std::int64_t first, std::int64_t count) {
  view.data = static_cast<std::byte*>(view.data) + first * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = count;
  return view;
}

inline TensorView first_rows(const TensorView& view, std::int64_t count) {
  return slice(view, 0, 0, count);
}

/// The indices `first`, `first + step` and so on of the first axis.
inline TensorView every_nth(TensorView view, std::int64_t first, std::int64_t step) {
  view = slice(view, 0, first, (view.shape[0] - first + step - 1) / step);
  view.strides[0] *= step;
  return view;
}

/// Turns [n * size, ...] into [n, size, ...].
inline TensorView split_first(TensorView view, std::int64_t n) {
  std::shift_right(view.shape.begin(), view.shape.end(), 1);
  std::shift_right(view.strides.begin(), view.strides.end(), 1);
  view.shape[0] = n;
  view.shape[1] /= n;
  view.strides[0] = view.shape[1] * view.strides[1];
  ++view.rank;
  return view;
}

/// One index of the first axis, without that axis.
inline TensorView select(TensorView view, std::int64_t index) {
  view = slice(view, 0, index, 1);
  std::shift_left(view.shape.begin(), view.shape.end(), 1);
  std::shift_left(view.strides.begin(), view.strides.end(), 1);
  --view.rank;
  return view;
}

/// Turns [M, N] into [N, M].
inline TensorView swap_axes(TensorView view) {
  std::swap(view.shape[0], view.shape[1]);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

/// Turns [N, ...] into [N, 1, ...].
inline TensorView one_by_one(TensorView view) {
  std::shift_right(view.shape.begin() + 1, view.shape.end(), 1);
  std::shift_right(view.strides.begin() + 1, view.strides.end(), 1);
  view.shape[1] = 1;
  view.strides[1] = view.strides[0];
  ++view.rank;
  return view;
}

/// Turns [..., n * size] into [..., n, size].
inline TensorView split_last(TensorView view, std::int64_t size) {
  const int last = view.rank++ - 1;
  view.shape[last] /= size;
  view.shape[last + 1] = size;
  view.strides[last + 1] = view.strides[last];
  view.strides[last] *= size;
  return view;
}

/// The reverse, for last two axes that lie as split_last leaves them.
inline TensorView merge_last(TensorView view) {
  const int last = --view.rank;
  view.shape[last - 1] *= view.shape[last];
  view.strides[last - 1] = view.strides[last];
  return view;
}

}  // namespace fulmen
