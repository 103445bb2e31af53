// One call from Python into an operation: reading its arguments, running it, reporting back.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "fulmen/backend.h"
#include "fulmen/error.h"
#include "fulmen/tensor.h"
#include "torch_bridge.h"

namespace fulmen::python {

/// Turns fulmen::Error into Python's exceptions, and Fulmen's warnings into Python's.
void route_errors_and_warnings();

/// An argument that C++ has no way to represent is refused here; the operation checks the rest.
class Call {
 public:
  /// The dtypes that an argument may have, for the error message.
  static constexpr const char* kFloats = "float16, bfloat16 or float32";
  static constexpr const char* kFloat32 = "float32";
  static constexpr const char* kInt32 = "int32";

  explicit Call(const char* operation) : operation_(operation) {}

  [[nodiscard]] TensorView tensor(const char* name, nb::handle value,
                                  const char* dtypes = kFloats) const;
  [[nodiscard]] std::optional<TensorView> optional_tensor(const char* name, nb::handle value,
                                                          const char* dtypes) const;
  [[nodiscard]] std::optional<std::int64_t> optional_integer(const char* name,
                                                             nb::handle value) const;
  [[nodiscard]] static std::optional<float> optional_float(nb::handle value) {
    if (value.is_none()) return std::nullopt;
    return static_cast<float>(nb::cast<double>(value));
  }
  /// The tensor, or the number if that is None.
  [[nodiscard]] std::variant<float, TensorView> scale(const char* name, nb::handle scales,
                                                      nb::handle number) const {
    if (scales.is_none()) return static_cast<float>(nb::cast<double>(number));
    return tensor(name, scales, kFloat32);
  }
  /// From a name, or None.
  [[nodiscard]] Backend backend(nb::handle name) const;

  [[noreturn]] void refuse(Error::Kind kind, const std::string& reason) const;

  /// Calls `operation(context)` without the GIL, in torch's context for `device`.
  template <typename Operation>
  static void run(Device device, const Operation& operation) {
    Workspace workspace(device);
    Context context = context_on(device);
    context.workspace = [&workspace](std::size_t bytes) { return workspace.allocate(bytes); };
    {
      const nb::gil_scoped_release no_gil;
      operation(context);
    }
    issue_warnings();
  }

  /// Warnings wait until the operation has returned, because a filter can make one an exception.
  static void issue_warnings();

 private:
  const char* operation_;
};

}  // namespace fulmen::python
