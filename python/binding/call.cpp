#include "call.h"

#include <algorithm>
#include <cstddef>
#include <exception>
#include <stdexcept>
#include <utility>
#include <vector>

namespace fulmen::python {
namespace {

std::vector<std::string>& pending_warnings() {
  thread_local std::vector<std::string> messages;
  return messages;
}

PyObject* exception_type(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::kValue:
      return PyExc_ValueError;
    case Error::Kind::kType:
      return PyExc_TypeError;
    case Error::Kind::kDevice:
      break;
  }
  return PyExc_RuntimeError;
}

std::optional<DType> dtype_of(dlpack::DataType type) {
  using dlpack::scalar;
  using dlpack::TypeCode;
  if (type == scalar(TypeCode::Bfloat, 16)) return DType::kBFloat16;
  if (type == scalar(TypeCode::Float, 16)) return DType::kFloat16;
  if (type == scalar(TypeCode::Float, 32)) return DType::kFloat32;
  if (type == scalar(TypeCode::Int, 32)) return DType::kInt32;
  if (type == scalar(TypeCode::Int, 8)) return DType::kInt8;
  if (type == scalar(TypeCode::UInt, 8)) return DType::kUInt8;
  if (type == scalar(TypeCode::Bool, 8)) return DType::kBool;
  if (type == dlpack::kFloat8E4M3) return DType::kFloat8E4M3;
  return std::nullopt;
}

std::optional<Device> device_of(const dlpack::Tensor& tensor) {
  if (tensor.device.device_type == dlpack::kCuda) return Device::cuda(tensor.device.device_id);
  if (tensor.device.device_type == dlpack::kCpu) return Device::cpu();
  return std::nullopt;
}

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (text.append(parts), ...);
  return text;
}

/// Such as "float64" for a tensor's dtype.
std::string attribute(nb::handle tensor, const char* name) {
  const nb::object value = tensor.attr(name);
  return nb::cast<const char*>(nb::str(value).attr("removeprefix")("torch."));
}

/// The tensor's description, unless it is sparse, nested, or on a device with no memory to read.
std::optional<BorrowedTensor> try_borrow(nb::handle value) {
  try {
    return borrow_tensor(value);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;
  }
}

bool lacks_memory(const dlpack::Tensor& tensor) {
  const std::int64_t* begin = tensor.shape;
  const std::int64_t* end = begin + tensor.ndim;
  return tensor.data == nullptr && std::find(begin, end, 0) == end;
}

/// The stack level of the nearest caller outside Fulmen and torch.
int users_stack_level() {
  int level = 1;
  for (nb::object frame = nb::module_::import_("sys").attr("_getframe")(); !frame.is_none();
       frame = frame.attr("f_back"), ++level) {
    const nb::str module(frame.attr("f_globals").attr("get")("__name__"));
    const std::string_view name = module.c_str();
    if (!name.starts_with("fulmen.") && !name.starts_with("torch.")) return level;
  }
  return 1;
}

}  // namespace

void route_errors_and_warnings() {
  set_warning_handler([](const char* message) { pending_warnings().emplace_back(message); });
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetString(exception_type(error.kind()), error.what());
    }
  });
}

void NamedValues::add(const nb::dict& items) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(items.ptr(), &place, &key, &value) != 0;) {
    if (value == Py_None) continue;
    Item& item = items_.at(count_++);
    item.value = value;
    item.name = PyUnicode_AsUTF8AndSize(key, &item.size);
    if (item.name == nullptr) throw nb::python_error();
  }
}

void NamedValues::check_all_taken(const char* operation) const {
  if (count_ == 0) return;
  throw std::logic_error(concat(operation, ": the binding does not read ", items_[0].name));
}

void Call::define(nb::module_& module, const char* name, void (*bind)(Call&)) {
  module.def(name, [=](const nb::dict& tensors, const nb::dict& scalars, const nb::dict& results) {
    Call call(name);
    call.tensors_.add(tensors);
    call.tensors_.add(results);
    call.scalars_.add(scalars);
    bind(call);
  });
}

TensorView Call::tensor(std::string_view name, const char* dtypes) {
  const nb::handle value = tensors_.take(name);
  if (!value) refuse(Error::Kind::kType, concat(name, " is missing; expected a torch.Tensor"));
  return view_of(name, value, dtypes);
}

TensorView Call::view_of(std::string_view name, nb::handle value, const char* dtypes) const {
  const std::optional<BorrowedTensor> borrowed = try_borrow(value);
  const std::optional<Device> device = borrowed ? device_of(borrowed->tensor) : std::nullopt;
  if (!borrowed || !device || lacks_memory(borrowed->tensor)) {
    refuse(Error::Kind::kValue,
           concat(name, " has layout ", attribute(value, "layout"), " on ",
                  attribute(value, "device"), " and no memory that can be read",
                  "; expected a dense tensor on the CPU or a CUDA GPU"));
  }
  const dlpack::Tensor& tensor = borrowed->tensor;
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype) {
    refuse(Error::Kind::kType,
           concat(name, " has dtype ", attribute(value, "dtype"), "; expected ", dtypes));
  }
  if (tensor.ndim > TensorView::kMaxRank) {
    refuse(Error::Kind::kValue,
           concat(name, " has ", std::to_string(tensor.ndim), " dimensions; expected at most 4"));
  }
  TensorView view{.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                  .dtype = *dtype,
                  .device = *device,
                  .rank = tensor.ndim};
  std::copy_n(tensor.shape, tensor.ndim, view.shape.begin());
  std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  return view;
}

void Call::convert(std::string_view name, nb::handle value, std::int64_t& to) const {
  if (nb::try_cast(value, to)) return;
  refuse(Error::Kind::kValue, concat(name, " is ", nb::str(value).c_str(),
                                     "; expected an integer that fits in 64 bits"));
}

void Call::convert(std::string_view name, nb::handle value, int& to) const {
  if (nb::try_cast(value, to)) return;
  refuse(Error::Kind::kValue, concat(name, " is ", nb::str(value).c_str(),
                                     "; expected an integer that fits in 32 bits"));
}

void Call::convert(std::string_view, nb::handle value, Backend& to) const try {
  to = backend_named(nb::cast<const char*>(value));
} catch (const Error& error) {
  refuse(error.kind(), error.what());
}

void Call::convert(std::string_view, nb::handle value, Activation& to) const try {
  to = activation_named(nb::cast<const char*>(value));
} catch (const Error& error) {
  refuse(error.kind(), error.what());
}

void Call::refuse(Error::Kind kind, const std::string& reason) const {
  throw Error(kind, concat(operation_, ": ", reason));
}

void Call::issue_warnings() {
  for (const std::string& message : std::exchange(pending_warnings(), {})) {
    if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), users_stack_level()) != 0) {
      throw nb::python_error();
    }
  }
}

}  // namespace fulmen::python
