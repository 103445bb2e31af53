// What the operations need from PyTorch, without linking to it: tensors, the current stream, the
// thread count and scratch memory.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "dlpack.h"
#include "fulmen/tensor.h"

namespace fulmen::python {

namespace nb = nanobind;

/// `exchange_api` is torch.Tensor.__dlpack_c_exchange_api__, or None. When it is missing or of an
/// unknown version, the next three Python functions do its work. Returns whether it will be used.
/// `to_dlpack` returns a capsule, and a type code to replace the one in it or None.
bool connect_torch(nb::handle exchange_api, nb::callable to_dlpack, nb::callable current_stream,
                   nb::callable new_workspace, nb::callable thread_count);

/// A tensor's description, valid while this object lives and no Python code runs.
struct BorrowedTensor {
  dlpack::Tensor tensor;
  nb::object capsule;
};

/// Throws nb::python_error for a tensor that DLPack can't describe.
BorrowedTensor borrow_tensor(nb::handle tensor);

// The next two are on the path of every small call, and Python would take twice as long for them.

enum class Inspection : std::uint8_t { kSpecial, kOrdinary, kRequiresGrad };

/// kSpecial if a value is no tensor, is of a subclass other than Parameter, is lazily negated, or
/// has no memory, like meta tensors, autograd's zeros and torch.func's leftover wrappers.
Inspection inspect(const nb::dict& tensors);

/// A new, contiguous tensor like `tensor`. None unless that is wider than 8 bits and has the last
/// size of `partner`, and both are ordinary.
nb::object quick_empty_like(nb::handle tensor, nb::handle partner);

/// torch's current stream on a GPU, or its thread count on the CPU.
Context context_on(Device device);

/// Scratch memory from torch's allocator. That allocator orders reuse by stream, so the memory can
/// go back as soon as the work is queued.
class Workspace {
 public:
  explicit Workspace(Device device) : device_(device) {}

  /// Needs no GIL, unlike the destructor.
  void* allocate(std::size_t bytes);

 private:
  struct Release {
    void operator()(dlpack::ManagedTensor* tensor) const { tensor->deleter(tensor); }
  };

  Device device_;
  std::unique_ptr<dlpack::ManagedTensor, Release> managed_;
  nb::object tensor_;
};

}  // namespace fulmen::python
