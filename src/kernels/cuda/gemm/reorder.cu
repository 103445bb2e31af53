// A block takes one row. It scatters the elements in shared memory, a window of the result at a
// time, so that it reads and writes global memory in order.
#include "kernels/cuda/gemm/reorder.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/tiles.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWindowBytes = 32 << 10;

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    reorder_kernel(const __grid_constant__ ReorderParams params) {
  constexpr int kWindow = kWindowBytes / sizeof(Element);
  auto& window = dynamic_shared<Element[kWindow]>();
  const int thread = static_cast<int>(threadIdx.x);
  const int batch = static_cast<int>(blockIdx.x) / params.gemm.m;
  const int row = static_cast<int>(blockIdx.x) % params.gemm.m;
  Element* to = static_cast<Element*>(params.to.data) + params.to.offset(batch, row, 0);
  pdl_wait();
  pdl_trigger();
  for (int first = 0; first < params.columns; first += kWindow) {
    const int size = min(params.columns - first, kWindow);
    // A thread clears the places that it has just read itself, so that needs no barrier.
    for (int i = thread; i < size; i += kThreads) window[i] = 0;
    __syncthreads();
    params.for_each_element<Element>(batch, row, thread, kThreads, [&](int column, Element value) {
      if (column >= first && column < first + size) window[column - first] = value;
    });
    __syncthreads();
    for (int i = thread; i < size; i += kThreads) to[first + i] = window[i];
  }
}

}  // namespace

void reorder(const ReorderParams& params, const Launch& launch) {
  const Grid grid{checked_tiles(params.gemm, std::int64_t{params.gemm.batch} * params.gemm.m),
                  kThreads, kWindowBytes};
  if (size_of(params.to.dtype) == 2) {
    return launch_kernel<reorder_kernel<std::uint16_t>>(params, grid, launch, "reorder");
  }
  launch_kernel<reorder_kernel<std::uint32_t>>(params, grid, launch, "reorder");
}

}  // namespace fulmen::kernels::cuda
