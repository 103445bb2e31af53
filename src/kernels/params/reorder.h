// Brings a GEMM's rows into the order in which its weight stores K (Weight::order).
#pragma once

#include "kernels/params/gemm.h"

namespace fulmen::kernels {

/// Element k of each row of the GEMM goes to column order[group, k] of that row of `to`. The other
/// columns get zeros, and an element whose column lies outside is dropped.
struct ReorderParams {
  GemmParams gemm;  ///< For its a, sources and groups.
  Matrix order;     ///< int32 [groups, k]
  Matrix to;        ///< [batch, m, columns], of a's dtype, with dense rows.
  int columns = 0;

  /// Rows past the last end count as the last group's.
  [[nodiscard]] FULMEN_HOST_DEVICE int group_of(int row) const {
    int first = 0;
    for (int last = gemm.groups - 1; first < last;) {
      const int middle = (first + last) / 2;
      if (row < gemm.end_of(middle)) {
        last = middle;
      } else {
        first = middle + 1;
      }
    }
    return first;
  }

  /// Calls `put(column, element)` for the elements `first`, `first + step` and so on of a row.
  template <typename Element, typename Put>
  FULMEN_HOST_DEVICE void for_each_element(int batch, int row, int first, int step,
                                           const Put& put) const {
    const auto* from =
        static_cast<const Element*>(gemm.a.data) + gemm.a.offset(batch, gemm.source_of(row), 0);
    const auto* places =
        static_cast<const std::int32_t*>(order.data) + order.offset(0, group_of(row), 0);
    for (int k = first; k < gemm.k; k += step) {
      const int column = places[k * order.column_stride];
      if (column >= 0 && column < columns) put(column, from[k * gemm.a.column_stride]);
    }
  }
};

}  // namespace fulmen::kernels
