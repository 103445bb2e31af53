#include "fulmen/tensor.h"

#include <algorithm>

#include "core/text.h"
#include "fulmen/error.h"

namespace fulmen {

TensorView TensorView::contiguous(void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  const auto refuse = [&](const auto&... expected) {
    throw Error(Error::Kind::kValue, concat("TensorView::contiguous: shape is ", Extents(shape),
                                            "; expected ", expected...));
  };
  if (shape.size() > kMaxRank) refuse("at most ", kMaxRank, " dimensions");

  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.shape[axis] < 0) refuse("no negative size");
    view.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(view.shape[axis], 1), &stride)) {
      refuse("fewer than 2^63 elements");
    }
  }
  return view;
}

}  // namespace fulmen
