// One call from Python into an operation: reading its arguments, running it, reporting back.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "fulmen/backend.h"
#include "fulmen/error.h"
#include "fulmen/gemm.h"
#include "fulmen/tensor.h"
#include "torch_bridge.h"

namespace fulmen::python {

/// Turns fulmen::Error into Python's exceptions, and Fulmen's warnings into Python's.
void route_errors_and_warnings();

/// The items of some dicts, borrowed from them. A small call asks for many names that are absent.
class NamedValues {
 public:
  /// Leaves out those that are None.
  void add(const nb::dict& items);

  /// Removes one and returns it, or null.
  nb::handle take(std::string_view name) {
    for (std::size_t i = 0; i < count_; ++i) {
      if (std::string_view(items_[i].name, items_[i].size) != name) continue;
      return std::exchange(items_[i], items_[--count_]).value;
    }
    return {};
  }

  void check_all_taken(const char* operation) const;

 private:
  struct Item {
    const char* name;
    Py_ssize_t size;
    PyObject* value;
  };

  std::array<Item, 48> items_;
  std::size_t count_ = 0;
};

/// Python passes three dicts: the tensors, the scalars, and the results that it has allocated.
/// Arguments are found by name, and one that the operation's binding never asks for is an error.
///
/// An argument that C++ has no way to represent is refused here; the operation checks the rest.
class Call {
 public:
  /// The dtypes that an argument may have, for the error message.
  static constexpr const char* kFloats = "float16, bfloat16 or float32";
  static constexpr const char* kFloat32 = "float32";
  static constexpr const char* kInt32 = "int32";

  /// Adds `name(tensors, scalars, results)` to the module.
  static void define(nb::module_& module, const char* name, void (*bind)(Call&));

  /// An input or a result that must be there.
  [[nodiscard]] TensorView tensor(std::string_view name, const char* dtypes = kFloats);
  [[nodiscard]] std::optional<TensorView> optional_tensor(std::string_view name,
                                                          const char* dtypes = kFloats) {
    std::optional<TensorView> view;
    read(name, view, dtypes);
    return view;
  }

  /// Each leaves `to` as it is when the argument is absent or None.
  void read(std::string_view name, std::optional<TensorView>& to, const char* dtypes = kFloats) {
    if (const nb::handle value = tensors_.take(name)) to = view_of(name, value, dtypes);
  }
  template <typename Scalar>
  void read(std::string_view name, Scalar& to) {
    if (const nb::handle value = scalars_.take(name)) convert(name, value, to);
  }
  /// A tensor, or else a number of type `Number`.
  template <typename Number, typename... Types>
  void read_tensor_or(std::string_view name, std::variant<Types...>& to, const char* dtypes) {
    std::optional<Number> number;
    read(name, number);
    if (number) to = *number;
    if (const nb::handle value = tensors_.take(name)) to = view_of(name, value, dtypes);
  }
  /// For a scalar that Python has used in allocating the results.
  void skip(std::string_view name) { scalars_.take(name); }

  [[noreturn]] void refuse(Error::Kind kind, const std::string& reason) const;

  /// Calls `operation(context)` without the GIL, in torch's context for `device`.
  template <typename Operation>
  void run(Device device, const Operation& operation) const {
    tensors_.check_all_taken(operation_);
    scalars_.check_all_taken(operation_);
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

  /// For tensors that come in no dict.
  explicit Call(const char* operation) : operation_(operation) {}
  [[nodiscard]] TensorView view_of(std::string_view name, nb::handle value,
                                   const char* dtypes) const;

 private:
  void convert(std::string_view name, nb::handle value, std::int64_t& to) const;
  void convert(std::string_view name, nb::handle value, int& to) const;
  void convert(std::string_view name, nb::handle value, Backend& to) const;
  void convert(std::string_view name, nb::handle value, Activation& to) const;
  static void convert(std::string_view, nb::handle value, bool& to) { to = nb::cast<bool>(value); }
  static void convert(std::string_view, nb::handle value, double& to) {
    to = nb::cast<double>(value);
  }
  static void convert(std::string_view, nb::handle value, float& to) {
    to = static_cast<float>(nb::cast<double>(value));
  }
  template <typename Scalar>
  void convert(std::string_view name, nb::handle value, std::optional<Scalar>& to) const {
    convert(name, value, to.emplace());
  }

  const char* operation_;
  NamedValues tensors_, scalars_;
};

}  // namespace fulmen::python
