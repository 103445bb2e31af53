#include "kernels/cuda/attention/copy.h"
#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/elements.cuh"

namespace fulmen::kernels::cuda {
namespace {

static_assert(copy_padding(DType::kFloat32) % chunks::kSize == 0, "the padding is whole chunks");

struct CopyParams {
  HeadShape padded;
  int head_dim;
  HeadTensor source, target;
};

FULMEN_DEVICE uint2 load_bytes(const HeadTensor& tensor, const chunks::Place& place) {
  const std::uint8_t* start = chunks::start_of<std::uint8_t>(tensor, place);
  if (place.count == chunks::kSize && tensor.dim_stride == 1 &&
      reinterpret_cast<std::uintptr_t>(start) % sizeof(uint2) == 0) {
    return *reinterpret_cast<const uint2*>(start);
  }
  std::uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < chunks::kSize; ++i) {
    if (i < place.count) words[i / 4] |= std::uint32_t{start[i * tensor.dim_stride]} << (i % 4 * 8);
  }
  return {words[0], words[1]};
}

FULMEN_DEVICE void copy_fp8(const CopyParams& params, const chunks::Place& place) {
  const uint2 bytes = load_bytes(params.source, place);
  if (params.target.dtype == DType::kFloat8E4M3) {
    *reinterpret_cast<uint2*>(chunks::start_of<std::uint8_t>(params.target, place)) = bytes;
    return;
  }
  const uint2 low = dequantize_fp8<__nv_bfloat16>(bytes.x),
              high = dequantize_fp8<__nv_bfloat16>(bytes.y);
  *reinterpret_cast<uint4*>(chunks::start_of<std::uint16_t>(params.target, place)) = {
      low.x, low.y, high.x, high.y};
}

FULMEN_DEVICE void copy_floats(const CopyParams& params, chunks::Place place) {
  const chunks::Bits bits = chunks::load(params.source, place);
  place.count = chunks::kSize;
  chunks::store(params.target, place, chunks::to_float(bits, params.source.dtype));
}

__global__ void __launch_bounds__(chunks::kThreads)
    copy_kernel(const __grid_constant__ CopyParams params) {
  chunks::for_each(params.padded, [&](chunks::Place place) {
#pragma unroll 1
    for (; place.first < params.padded.head_dim; place.first += place.team_size * chunks::kSize) {
      place.count = clamped(params.head_dim - place.first, 0, int{chunks::kSize});
      if (params.source.dtype == DType::kFloat8E4M3) {
        copy_fp8(params, place);
      } else {
        copy_floats(params, place);
      }
    }
  });
}

}  // namespace

void copy_padded(const HeadTensor& source, const HeadTensor& target, const HeadShape& shape,
                 const Launch& launch) {
  HeadShape padded = shape;
  padded.head_dim = round_up(shape.head_dim, copy_padding(target.dtype));
  chunks::launch_over(copy_kernel, CopyParams{padded, shape.head_dim, source, target}, padded,
                      launch, "launching the copy kernel");
}

}  // namespace fulmen::kernels::cuda
