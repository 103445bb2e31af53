// A block computes 64 x 64 sums, and a thread 4 x 4 of them. Operands pass through shared memory 16
// elements at a time, already converted; the next 16 are fetched into registers meanwhile.
#include "kernels/cuda/gemm/simt.h"

#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kDepth = 16;
constexpr int kThreads = chunks::kThreads;
constexpr int kFetches = kSide * kDepth / kThreads;

template <typename Sum>
struct alignas(16) Panel {
  Sum values[kDepth][kSide + 4];
};

FULMEN_HOST_DEVICE int tile_columns(const GemmParams& params) {
  return params.is_gated() ? kSide / 2 : kSide;
}

FULMEN_HOST_DEVICE std::int64_t tile_count(const GemmParams& params) {
  return std::int64_t{params.batch} * ceil_div(params.m, int{kSide}) *
         ceil_div(params.out_columns(), tile_columns(params));
}

/// A thread's share of one operand's panels. Neighbouring threads follow its smaller stride.
template <typename Sum>
class PanelFetcher {
 public:
  /// row_of(i) is the operand's row in place i of the panel, or negative.
  template <typename RowOf>
  FULMEN_DEVICE PanelFetcher(const Matrix& operand, const OperandScale* scale, int batch,
                             const RowOf& row_of)
      : operand_(operand),
        scale_(scale),
        batch_(batch),
        along_rows_(llabs(operand.row_stride) < llabs(operand.column_stride)) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) rows_[i] = row_of(place(i));
  }

  FULMEN_DEVICE void fetch(int first, int end) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const bool exists = rows_[i] >= 0 && first + k_of(i) < end;
      values_[i] = exists ? load(rows_[i], first + k_of(i)) : Sum{};
    }
  }

  FULMEN_DEVICE void put(Panel<Sum>& panel) const {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) panel.values[k_of(i)][place(i)] = values_[i];
  }

 private:
  FULMEN_DEVICE int place(int i) const {
    return static_cast<int>(along_rows_ ? threadIdx.x % kSide
                                        : (i * kThreads + threadIdx.x) / kDepth);
  }
  FULMEN_DEVICE int k_of(int i) const {
    return static_cast<int>(along_rows_ ? (i * kThreads + threadIdx.x) / kSide
                                        : threadIdx.x % kDepth);
  }

  FULMEN_DEVICE Sum load(int row, int column) const {
    const std::int64_t index = operand_.offset(batch_, row, column);
    if constexpr (std::is_integral_v<Sum>) {
      return static_cast<const std::int8_t*>(operand_.data)[index];
    } else {
      const float value = load_number(operand_.data, operand_.dtype, index);
      return scale_ == nullptr ? value : value * scale_->at(batch_, row, column / kScaleBlock);
    }
  }

  const Matrix& operand_;
  const OperandScale* scale_;
  int batch_;
  bool along_rows_;
  int rows_[kFetches];
  Sum values_[kFetches];
};

template <typename Sum>
FULMEN_DEVICE void compute_tile(const GemmParams& params, int batch, int row, int column) {
  __shared__ Panel<Sum> left, right;
  const bool gates = params.is_gated();
  const bool scaled = params.has_k_scales();
  PanelFetcher<Sum> a(params.a, scaled ? &params.a_scale : nullptr, batch,
                      [&](int i) { return row + i < params.m ? row + i : -1; });
  // When gated, a thread's four columns are two gates and their up projections.
  PanelFetcher<Sum> b(params.b, scaled ? &params.b_scale : nullptr, batch, [&](int i) {
    const int result = column + (gates ? i / 4 * 2 + i % 2 : i);
    if (result >= params.out_columns()) return -1;
    return gates && i % 4 >= 2 ? params.n / 2 + result : result;
  });

  const int down = static_cast<int>(threadIdx.x) / 16 * 4;
  const int across = static_cast<int>(threadIdx.x) % 16 * 4;
  Sum sums[4][4] = {};
  const Range ks = params.k_range(batch);
  a.fetch(ks.begin, ks.end);
  b.fetch(ks.begin, ks.end);
  for (int first = ks.begin; first < ks.end; first += kDepth) {
    a.put(left);
    b.put(right);
    __syncthreads();
    a.fetch(first + kDepth, ks.end);
    b.fetch(first + kDepth, ks.end);
#pragma unroll
    for (int k_of = 0; k_of < kDepth; ++k_of) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] += left.values[k_of][down + i / 4] * right.values[k_of][across + i % 4];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Sum pairs[2][2] = {{sums[i][0], sums[i][1]}, {sums[i][2], sums[i][3]}};
    finish_elements(params, batch, row + down + i, column + (gates ? across / 2 : across), pairs[0],
                    pairs[1]);
    if (!gates)
      finish_elements(params, batch, row + down + i, column + across + 2, pairs[1], pairs[1]);
  }
}

template <typename Sum>
__global__ void __launch_bounds__(kThreads)
    simt_gemm_kernel(const __grid_constant__ GemmParams params) {
  const int down = ceil_div(params.m, int{kSide});
  const int across = ceil_div(params.out_columns(), tile_columns(params));
  for (std::int64_t tile = blockIdx.x; tile < tile_count(params); tile += gridDim.x) {
    compute_tile<Sum>(params, static_cast<int>(tile / across / down),
                      static_cast<int>(tile / across % down) * kSide,
                      static_cast<int>(tile % across) * tile_columns(params));
  }
}

}  // namespace

void simt_gemm(const GemmParams& params, const Launch& launch) {
  const bool integers = params.a.dtype == DType::kInt8 && !params.has_k_scales();
  chunks::launch_threads(integers ? simt_gemm_kernel<int> : simt_gemm_kernel<float>, params,
                         tile_count(params) * kThreads, launch, "gemm");
}

}  // namespace fulmen::kernels::cuda
