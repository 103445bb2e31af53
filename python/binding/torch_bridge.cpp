#include "torch_bridge.h"

#include <cstdint>
#include <stdexcept>
#include <utility>

namespace fulmen::python {
namespace {

struct Torch {
  const dlpack::ExchangeApi* exchange = nullptr;
  nb::callable to_dlpack;
  nb::callable current_stream;
  nb::callable new_workspace;
  nb::callable thread_count;
  nb::object tensor_type, parameter_type, empty_like, contiguous_format;
  nb::object is_neg, requires_grad;
};

/// Never destroyed: a static destructor would release Python objects after the interpreter's end.
Torch& torch() {
  static auto* const instance = new Torch;
  return *instance;
}

const dlpack::ExchangeApi* usable_exchange_api(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (api != nullptr && api->version.major != dlpack::kMajorVersion) api = api->older;
  return api != nullptr && api->borrow != nullptr ? api : nullptr;
}

void* current_stream(int gpu) {
  void* stream = nullptr;
  if (const auto* exchange = torch().exchange) {
    if (exchange->current_stream(dlpack::kCuda, gpu, &stream) != 0) throw nb::python_error();
    return stream;
  }
  stream = PyLong_AsVoidPtr(torch().current_stream(gpu).ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return stream;
}

bool has_plain_type(nb::handle value) {
  return value.type().is(torch().tensor_type) || value.type().is(torch().parameter_type);
}

bool has_memory(nb::handle tensor) {
  try {
    if (torch().exchange != nullptr) return borrow_tensor(tensor).tensor.data != nullptr;
    return nb::cast<std::uintptr_t>(tensor.attr("data_ptr")()) != 0;  // Faster than a capsule.
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
}

}  // namespace

bool connect_torch(nb::handle exchange_api, nb::callable to_dlpack, nb::callable current_stream,
                   nb::callable new_workspace, nb::callable thread_count) {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object tensor_type = module.attr("Tensor");
  torch() = {.exchange = usable_exchange_api(exchange_api),
             .to_dlpack = std::move(to_dlpack),
             .current_stream = std::move(current_stream),
             .new_workspace = std::move(new_workspace),
             .thread_count = std::move(thread_count),
             .tensor_type = tensor_type,
             .parameter_type = module.attr("nn").attr("Parameter"),
             .empty_like = module.attr("empty_like"),
             .contiguous_format = module.attr("contiguous_format"),
             .is_neg = tensor_type.attr("is_neg"),
             .requires_grad = nb::steal(PyUnicode_InternFromString("requires_grad"))};
  return torch().exchange != nullptr;
}

BorrowedTensor borrow_tensor(nb::handle tensor) {
  BorrowedTensor borrowed;
  if (const auto* exchange = torch().exchange) {
    if (exchange->borrow(tensor.ptr(), &borrowed.tensor) != 0) throw nb::python_error();
    return borrowed;
  }
  if (!torch().to_dlpack.is_valid()) throw std::logic_error("connect_torch has not been called");
  // The capsule holds a DLManagedTensor, which starts with its DLTensor.
  const nb::object described = torch().to_dlpack(tensor);
  borrowed.capsule = described[0];
  const void* managed = PyCapsule_GetPointer(borrowed.capsule.ptr(), "dltensor");
  if (managed == nullptr) throw nb::python_error();
  borrowed.tensor = *static_cast<const dlpack::Tensor*>(managed);
  if (!described[1].is_none()) borrowed.tensor.dtype.code = nb::cast<std::uint8_t>(described[1]);
  return borrowed;
}

Inspection inspect(const nb::dict& tensors) {
  Inspection found = Inspection::kOrdinary;
  for (const auto [name, tensor] : tensors) {
    if (!has_plain_type(tensor) || !has_memory(tensor) || torch().is_neg(tensor).is(Py_True)) {
      return Inspection::kSpecial;
    }
    if (nb::getattr(tensor, torch().requires_grad).is(Py_True)) found = Inspection::kRequiresGrad;
  }
  return found;
}

nb::object quick_empty_like(nb::handle tensor, nb::handle partner) {
  const auto* exchange = torch().exchange;
  if (exchange == nullptr || !has_plain_type(tensor) || !has_plain_type(partner)) return nb::none();
  dlpack::Tensor own;
  dlpack::Tensor other;
  if (exchange->borrow(tensor.ptr(), &own) != 0 || exchange->borrow(partner.ptr(), &other) != 0) {
    PyErr_Clear();  // The operation meets the same fault, and names the argument.
    return nb::none();
  }
  if (own.dtype.bits <= 8 || own.ndim == 0 || other.ndim == 0 ||
      own.shape[own.ndim - 1] != other.shape[other.ndim - 1]) {
    return nb::none();
  }
  std::int64_t stride = 1;
  for (int axis = own.ndim - 1; axis >= 0; --axis) {
    if (own.strides[axis] != stride) {
      return torch().empty_like(tensor, nb::arg("memory_format") = torch().contiguous_format);
    }
    stride *= own.shape[axis];
  }
  return torch().empty_like(tensor);  // torch's parser charges for each keyword.
}

Context context_on(Device device) {
  Context context;
  if (device.type == Device::Type::kCuda) {
    context.stream = current_stream(device.index);
  } else {
    context.threads = nb::cast<int>(torch().thread_count());
  }
  return context;
}

void* Workspace::allocate(std::size_t bytes) {
  const bool on_gpu = device_.type == Device::Type::kCuda;
  if (const auto* exchange = torch().exchange) {
    auto size = static_cast<std::int64_t>(bytes);
    dlpack::Tensor prototype{.device = {on_gpu ? dlpack::kCuda : dlpack::kCpu, device_.index},
                             .ndim = 1,
                             .dtype = dlpack::scalar(dlpack::TypeCode::UInt, 8),
                             .shape = &size};
    // A failure is tried again below, where it becomes torch's own OutOfMemoryError.
    const auto ignore_error = [](void*, const char*, const char*) {};
    dlpack::ManagedTensor* managed = nullptr;
    if (exchange->allocate(&prototype, &managed, nullptr, ignore_error) == 0) {
      managed_.reset(managed);
      return static_cast<std::byte*>(managed->tensor.data) + managed->tensor.byte_offset;
    }
  }
  const nb::gil_scoped_acquire gil;
  tensor_ = torch().new_workspace(bytes, on_gpu ? "cuda" : "cpu", device_.index);
  const BorrowedTensor borrowed = borrow_tensor(tensor_);
  return static_cast<std::byte*>(borrowed.tensor.data) + borrowed.tensor.byte_offset;
}

}  // namespace fulmen::python
