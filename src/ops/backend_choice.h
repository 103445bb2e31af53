// Which kernels run a call.
#pragma once

#include <string>
#include <string_view>

#include "fulmen/backend.h"
#include "fulmen/error.h"
#include "ops/checks.h"
#include "runtime/build.h"
#include "runtime/cuda/machine.h"

namespace fulmen::ops {

struct BackendRequest {
  Device device;
  Backend option = Backend::kAuto;
  /// FULMEN_BACKEND, which counts when the option is kAuto.
  std::string_view variable;
};

/// A backend, or kAuto and why nothing can run.
struct BackendChoice {
  Backend backend = Backend::kAuto;
  Error::Kind kind = Error::Kind::kDevice;
  std::string problem;
};

/// A pure function of its arguments. It looks at `machine` only for a GPU.
BackendChoice choose_backend(const BackendRequest& request, const runtime::Build& build,
                             const kernels::cuda::Machine& machine);

/// The choice for this build and this machine. A request for the CPU leaves the driver unloaded.
BackendChoice choose_backend(const BackendRequest& request);

/// As choose_backend, but throws when nothing can run.
Backend require_backend(const Checks& check, const BackendRequest& request);

/// For an operation that has one kernel for all GPUs. Throws if nothing can run on its device.
inline bool runs_on_gpu(const Checks& check) {
  return require_backend(check, {check.device(), Backend::kAuto, {}}) != Backend::kCpu;
}

/// For a device that has a backend. GPUs before Ampere have only float16.
bool computes_bfloat16(Device device);

}  // namespace fulmen::ops
