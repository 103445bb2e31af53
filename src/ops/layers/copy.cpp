#include "ops/layers/copy.h"

#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/gemm/matrix.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gemm/problem.h"
#include "ops/gpu_call.h"
#include "runtime/cuda/memory.h"

namespace fulmen::ops {
namespace {

namespace cuda = kernels::cuda;
using kernels::CopyParams;
using kernels::Matrix;

bool has_dense_rows(const CopyParams& params, const Matrix& matrix) {
  return (params.columns == 1 || matrix.column_stride == 1) &&
         (params.rows == 1 || matrix.row_stride >= params.columns);
}

void transfer(const Checks& check, CopyParams params, bool from_host, const Context& context) {
  const std::size_t size = size_of(params.to.dtype);
  std::vector<std::byte> converted;
  if (from_host && (params.from.dtype != params.to.dtype || !has_dense_rows(params, params.from))) {
    converted.resize(size * params.rows * params.columns);
    const Matrix dense{converted.data(), 0, params.columns, 1, params.to.dtype};
    kernels::cpu::copy({params.rows, params.columns, params.from, dense},
                       cpu_threads(check, context));
    params.from = dense;
  }
  if (!has_dense_rows(params, params.from) || !has_dense_rows(params, params.to)) {
    check.bad_value("a tensor's rows are not dense; expected dense rows between devices");
  }
  if constexpr (runtime::kBuild.cuda) {
    cuda::transfer({params.from.data, size * params.from.row_stride},
                   {params.to.data, size * params.to.row_stride}, params.rows,
                   size * params.columns, GpuCall(check, context).launch());
  }
}

}  // namespace

void copy(const TensorView& from, const TensorView& to, const Context& context) {
  const Argument source{"from", from};
  const Argument target{"to", to};
  const bool from_host = from.device == Device::cpu();
  const Checks check("copy", from_host ? target : source);
  Checks("copy", source).input(source);
  (to.device == Device::cpu() ? Checks("copy", target) : check).output(target);
  if (from.rank != 1) check.rank(source, 2, "[M, N] (or [N])");
  check.same_shape(target, source);
  if (!from_host) check.same_dtype(target, source);
  if (from.dtype != to.dtype) {
    check.floating(source);
    check.floating(target);
  }
  if (is_empty(from)) return;

  const CopyParams params{.rows = from.rank == 2 ? static_cast<int>(from.shape[0]) : 1,
                          .columns = static_cast<int>(from.shape[from.rank - 1]),
                          .from = matrix_of(from),
                          .to = matrix_of(to)};
  if (!runs_on_gpu(check)) {
    kernels::cpu::copy(params, cpu_threads(check, context));
  } else if (from.device != to.device) {
    transfer(check, params, from_host, context);
  } else if constexpr (runtime::kBuild.cuda) {
    cuda::copy_matrix(params.from, params.to, 1, params.rows, params.columns,
                      GpuCall(check, context).launch());
  }
}

}  // namespace fulmen::ops
