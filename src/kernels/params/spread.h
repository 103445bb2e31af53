// The contract of the kernels that turn logits over some tokens into logits over all.
#pragma once

#include <cmath>

#include "kernels/params/attention.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels {

/// Both matrices are fp32.
struct SpreadParams {
  int rows = 0;
  int known = 0;   ///< The columns of `logits`.
  int tokens = 0;  ///< Those of `out`.
  Matrix logits;
  IndexList columns;
  Matrix out;

  FULMEN_HOST_DEVICE void write(int row, int token) const {
    const int column = columns[token];
    static_cast<float*>(out.data)[out.offset(0, row, token)] =
        column >= 0 && column < known
            ? static_cast<const float*>(logits.data)[logits.offset(0, row, column)]
            : -INFINITY;
  }
};

}  // namespace fulmen::kernels
