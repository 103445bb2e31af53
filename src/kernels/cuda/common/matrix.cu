#include "kernels/cuda/common/matrix.h"

#include <limits>

#include "kernels/cuda/common/copy_chunks.cuh"
#include "kernels/cuda/common/elements.cuh"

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

/// A warp takes a row, and reads it twice.
__global__ void __launch_bounds__(kThreads)
    quantize_kernel(const __grid_constant__ QuantizeParams params) {
  constexpr int kWarps = kThreads / 32;
  const bool integers = params.target.dtype == DType::kInt8;
  for (auto row = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32); row < params.rows;
       row += static_cast<int>(gridDim.x) * kWarps) {
    const auto value_at = [&](int column) {
      return load_float(params.source.data, params.source.dtype,
                        params.source.offset(0, row, column));
    };
    // Compares the bits, among which NaN is the largest.
    unsigned bits = 0;
#pragma unroll 4
    for (int column = lane_index(); column < params.columns; column += 32) {
      bits = max(bits, __float_as_uint(value_at(column)) & 0x7fffffffU);
    }
    for (int distance = 16; distance > 0; distance /= 2) {
      bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, distance));
    }
    const float scale = bits == 0 ? 1.0F
                                  : greater(__uint_as_float(bits) / (integers ? 127.0F : 448.0F),
                                            std::numeric_limits<float>::min());
    if (lane_index() == 0) params.scales[row] = scale;
#pragma unroll 4
    for (int column = lane_index(); column < params.columns; column += 32) {
      const float value = value_at(column) / scale;
      static_cast<std::uint8_t*>(params.target.data)[params.target.offset(0, row, column)] =
          integers ? clamped(__float2int_rn(value), -127, 127) : pack_fp8_pair(value, 0.0F);
    }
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

void quantize(const QuantizeParams& params, const Launch& launch) {
  chunks::launch_threads(quantize_kernel, params, std::int64_t{params.rows} * 32, launch,
                         "quantize");
}

}  // namespace fulmen::kernels::cuda
