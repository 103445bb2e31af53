// Checks of an operation's arguments. A failure throws an Error that reads
// "<operation>: <argument> <what came>; expected <what is allowed>". A check that passes builds no
// text and allocates nothing.
#pragma once

#include <initializer_list>

#include "core/text.h"
#include "fulmen/error.h"
#include "fulmen/tensor.h"

namespace fulmen::ops {

/// A tensor and what the caller knows it as.
struct Argument {
  const char* name;
  const TensorView& view;
};

/// The view's rank must have been checked.
inline Extents shape_of(const TensorView& view) {
  return Extents(view.shape).first(static_cast<std::size_t>(view.rank));
}

bool is_empty(const TensorView& view);

class Checks {
 public:
  /// All the operation's tensors must be on the device of `first`.
  Checks(const char* operation, Argument first)
      : operation_(operation), first_name_(first.name), device_(first.view.device) {}

  [[nodiscard]] const char* operation() const { return operation_; }
  [[nodiscard]] Device device() const { return device_; }

  template <typename... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, const Parts&... parts) const {
    throw Error(kind, concat(operation_, ": ", parts...));
  }

  template <typename... Parts>
  [[noreturn]] void bad_value(const Parts&... parts) const {
    fail(Error::Kind::kValue, parts...);
  }

  /// A view that kernels can read: its rank, extents, device and address. Every tensor goes through
  /// this or `output` before any other check.
  void input(Argument tensor) const;
  /// As `input`, and no zero stride makes it overlap itself.
  void output(Argument tensor) const;

  /// `layout` names the axes, such as "[B, Sq, H, D]".
  void rank(Argument tensor, int rank, const char* layout) const;
  /// `meaning` says where `shape` comes from, such as "[B, H, Sq]".
  void shape(Argument tensor, std::initializer_list<std::int64_t> shape, const char* meaning) const;
  void same_shape(Argument tensor, Argument like) const;

  void dtype(Argument tensor, DType dtype) const;
  void floating(Argument tensor) const;
  void same_dtype(Argument tensor, Argument like) const;
  void same_dtype_or_float32(Argument tensor, Argument like) const;

 private:
  template <typename... Parts>
  [[noreturn]] void bad_dtype(Argument tensor, const Parts&... expected) const {
    fail(Error::Kind::kType, tensor.name, " has dtype ", tensor.view.dtype, "; expected ",
         expected...);
  }

  const char* operation_;
  const char* first_name_;
  Device device_;
};

}  // namespace fulmen::ops
