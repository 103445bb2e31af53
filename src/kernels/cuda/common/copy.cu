#include "kernels/cuda/common/copy.h"
#include "kernels/cuda/common/copy_chunks.cuh"

namespace fulmen::kernels::cuda {
namespace {

static_assert(kCopyPadding == chunks::kSize, "the padding is the rest of the last chunk");

struct CopyParams {
  HeadShape shape;
  HeadTensor source, target;
};

__global__ void __launch_bounds__(chunks::kThreads)
    copy_kernel(const __grid_constant__ CopyParams params) {
  chunks::for_each(params.shape, [&](chunks::Place place) {
    if (place.count == 0) return;
    const chunks::Bits bits = chunks::load(params.source, place);
    place.count = chunks::kSize;
    chunks::store(params.target, place, chunks::to_float(bits, params.source.dtype));
  });
}

}  // namespace

void copy_padded(const HeadTensor& source, const HeadTensor& target, const HeadShape& shape,
                 const Launch& launch) {
  chunks::launch_over(copy_kernel, CopyParams{shape, source, target}, shape, launch,
                      "launching the copy kernel");
}

}  // namespace fulmen::kernels::cuda
