#include "kernels/cuda/gemm/matrix.h"

#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/elements.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = chunks::kThreads;
constexpr int kSide = 64;

struct CopyParams {
  Matrix source, target;
  int batch, rows, columns;

  [[nodiscard]] FULMEN_HOST_DEVICE int down() const { return ceil_div(rows, int{kSide}); }
  [[nodiscard]] FULMEN_HOST_DEVICE int across() const { return ceil_div(columns, int{kSide}); }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t tiles() const {
    return std::int64_t{batch} * down() * across();
  }
};

/// Goes through shared memory, so that both matrices are walked along their smaller stride.
template <typename Element>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyParams params) {
  __shared__ Element held[kSide][kSide + 4 / sizeof(Element)];
  for (std::int64_t tile = blockIdx.x; tile < params.tiles(); tile += gridDim.x) {
    const auto batch = static_cast<int>(tile / params.across() / params.down());
    const auto top = static_cast<int>(tile / params.across() % params.down()) * kSide;
    const auto left = static_cast<int>(tile % params.across()) * kSide;
    const auto walk = [&](const Matrix& matrix, const auto& visit) {
      const bool along_rows = llabs(matrix.row_stride) < llabs(matrix.column_stride);
#pragma unroll 8
      for (unsigned i = threadIdx.x; i < kSide * kSide; i += kThreads) {
        const auto row = static_cast<int>(along_rows ? i % kSide : i / kSide);
        const auto column = static_cast<int>(along_rows ? i / kSide : i % kSide);
        if (top + row >= params.rows || left + column >= params.columns) continue;
        visit(static_cast<Element*>(matrix.data)[matrix.offset(batch, top + row, left + column)],
              held[row][column]);
      }
      __syncthreads();
    };
    walk(params.source, [](const Element& element, Element& place) { place = element; });
    walk(params.target, [](Element& element, const Element& place) { element = place; });
  }
}

}  // namespace

void copy_matrix(const Matrix& source, const Matrix& target, int batch, int rows, int columns,
                 const Launch& launch) {
  const CopyParams params{source, target, batch, rows, columns};
  if (params.tiles() == 0) return;
  const int size = size_of(source.dtype);
  chunks::launch_threads(size == 1   ? copy_kernel<std::uint8_t>
                         : size == 2 ? copy_kernel<std::uint16_t>
                                     : copy_kernel<std::uint32_t>,
                         params, params.tiles() * kThreads, launch, "copying a matrix");
}

}  // namespace fulmen::kernels::cuda
