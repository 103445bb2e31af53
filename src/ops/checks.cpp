#include "ops/checks.h"

#include <algorithm>
#include <cstdint>

#include "core/floats.h"
#include "kernels/params/attention.h"

namespace fulmen::ops {
namespace {

/// Only a view that overlaps itself comes near this. Below it, sizes in bytes can't overflow.
constexpr double kMaxElements = 0x1p56;

}  // namespace

bool is_empty(const TensorView& view) {
  return std::ranges::any_of(shape_of(view), [](std::int64_t extent) { return extent == 0; });
}

void Checks::input(Argument tensor) const {
  const TensorView& view = tensor.view;
  if (view.rank < 0 || view.rank > TensorView::kMaxRank) {
    bad_value(tensor.name, " has rank ", view.rank, "; expected 0 to ", TensorView::kMaxRank);
  }
  if (view.device != device_) {
    bad_value(tensor.name, " is on ", view.device, "; expected ", device_, ", the device of ",
              first_name_);
  }
  double elements = 1;
  for (const std::int64_t extent : shape_of(view)) {
    if (extent < 0 || extent > kernels::kMaxExtent) {
      bad_value(tensor.name, " has shape ", shape_of(view), "; expected sizes from 0 to ",
                kernels::kMaxExtent);
    }
    elements *= static_cast<double>(extent);
  }
  if (elements == 0) return;
  if (elements > kMaxElements) {
    bad_value(tensor.name, " has shape ", shape_of(view), "; expected at most 2^56 elements");
  }
  if (view.data == nullptr) {
    bad_value(tensor.name, " has null data; expected memory for its shape ", shape_of(view));
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    bad_value(tensor.name, " starts inside an element; expected an address that is a multiple of ",
              size_of(view.dtype), " bytes for ", view.dtype);
  }
}

void Checks::output(Argument tensor) const {
  input(tensor);
  const TensorView& view = tensor.view;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1 && !is_empty(view)) {
      bad_value(tensor.name, " has stride 0 on axis ", axis, " of shape ", shape_of(view),
                "; expected an output that doesn't overlap itself");
    }
  }
}

void Checks::rank(Argument tensor, int rank, const char* layout) const {
  if (tensor.view.rank == rank) return;
  bad_value(tensor.name, " has shape ", shape_of(tensor.view), "; expected ", rank,
            rank == 1 ? " dimension, " : " dimensions, ", layout);
}

void Checks::shape(Argument tensor, std::initializer_list<std::int64_t> shape,
                   const char* meaning) const {
  if (std::ranges::equal(shape_of(tensor.view), shape)) return;
  bad_value(tensor.name, " has shape ", shape_of(tensor.view), "; expected ", Extents(shape), ", ",
            meaning);
}

void Checks::same_shape(Argument tensor, Argument like) const {
  if (std::ranges::equal(shape_of(tensor.view), shape_of(like.view))) return;
  bad_value(tensor.name, " has shape ", shape_of(tensor.view), "; expected ", shape_of(like.view),
            ", the shape of ", like.name);
}

void Checks::dtype(Argument tensor, DType dtype) const {
  if (tensor.view.dtype != dtype) bad_dtype(tensor, dtype);
}

void Checks::floating(Argument tensor) const {
  if (is_float(tensor.view.dtype)) return;
  bad_dtype(tensor, "float16, bfloat16 or float32");
}

void Checks::same_dtype(Argument tensor, Argument like) const {
  if (tensor.view.dtype == like.view.dtype) return;
  bad_dtype(tensor, like.view.dtype, ", the dtype of ", like.name);
}

void Checks::same_dtype_or_float32(Argument tensor, Argument like) const {
  if (tensor.view.dtype == like.view.dtype || tensor.view.dtype == DType::kFloat32) return;
  bad_dtype(tensor, like.view.dtype, ", the dtype of ", like.name,
            like.view.dtype == DType::kFloat32 ? "" : ", or float32");
}

}  // namespace fulmen::ops
