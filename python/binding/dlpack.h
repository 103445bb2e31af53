// The part of the DLPack 1.x ABI that nanobind doesn't declare: the C exchange table.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace fulmen::python::dlpack {

using DataType = nanobind::dlpack::dtype;
using Tensor = nanobind::dlpack::dltensor;
using TypeCode = nanobind::dlpack::dtype_code;

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;

constexpr DataType scalar(TypeCode code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

/// kDLFloat8_e4m3fn, which older releases of nanobind have no name for.
inline constexpr DataType kFloat8E4M3{10, 8, 1};

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

/// DLManagedTensorVersioned.
struct ManagedTensor {
  Version version;
  void* manager;
  void (*deleter)(ManagedTensor* self);
  std::uint64_t flags;
  Tensor tensor;
};

/// DLPackExchangeAPI. Only the first two members keep their place across major versions. Every
/// function returns 0 on success.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  int (*allocate)(Tensor* prototype, ManagedTensor** out, void* error_context,
                  void (*set_error)(void* error_context, const char* kind, const char* message));
  int (*export_managed)(void* object, ManagedTensor** out);
  int (*import_managed)(ManagedTensor* tensor, void** object);
  int (*borrow)(void* object, Tensor* out);  ///< May be null.
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace fulmen::python::dlpack
