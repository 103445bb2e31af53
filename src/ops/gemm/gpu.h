// Runs a GEMM on a GPU: stages the operands that the tensor cores can't read
// in place, takes workspace, launches.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fulmen/backend.h"
#include "fulmen/tensor.h"
#include "kernels/params/gemm.h"
#include "ops/checks.h"

namespace fulmen::ops {

enum class RightOperand : std::uint8_t { kMayBeCopied, kWeight };

struct OperandCopy {
  kernels::Matrix layout;  ///< With no data.
  int batch = 0;           ///< What is copied: 1 for a broadcast batch.
  std::size_t bytes = 0;   ///< Rounded up, so that what follows in the workspace is aligned.
};

/// K is contiguous and rows are padded to 16 bytes. A broadcast batch stays broadcast.
OperandCopy plan_operand_copy(const kernels::Matrix& source, int batch, int rows, int k);

void run_on_gpu(const Checks& check, Backend backend, kernels::GemmParams params,
                RightOperand right, const Context& context);

}  // namespace fulmen::ops
