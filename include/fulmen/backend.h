// The families of kernels, and which of them this build and this machine have.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fulmen/tensor.h"

namespace fulmen {

/// kAuto follows FULMEN_BACKEND if it is set, and otherwise the tensors' device.
/// The variable is read once, by the first call that needs it.
enum class Backend : std::uint8_t { kAuto, kCpu, kSm90, kSm80 };

/// "auto", "cpu", "sm80" or "sm90".
const char* name_of(Backend backend);

/// The inverse of name_of. Throws for any other name.
Backend backend_named(std::string_view name);

/// The backends compiled into this library.
std::vector<Backend> built_backends();

struct DeviceInfo {
  Device device;
  std::string description;  ///< Such as "AVX2" or "NVIDIA H100 80GB HBM3, sm_90".
  Backend backend;          ///< What kAuto picks here; kAuto itself when nothing can run.
  std::string problem;      ///< Why nothing can run, or empty.
};

/// The CPU, then every visible GPU. Doesn't throw when there is no driver.
std::vector<DeviceInfo> devices();

/// Such as "0.2.0".
const char* version();

}  // namespace fulmen
