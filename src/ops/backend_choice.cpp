#include "ops/backend_choice.h"

#include <iterator>

#include "core/text.h"

namespace fulmen::ops {
namespace {

using kernels::cuda::Gpu;
using kernels::cuda::Machine;

constexpr int kOldestArchitecture = 70;
constexpr int kHopperSharedBytes = 227 << 10;

template <typename... Parts>
BackendChoice refusal(Error::Kind kind, const Parts&... parts) {
  return {Backend::kAuto, kind, concat(parts...)};
}

template <typename... Parts>
BackendChoice unusable(Device device, const Parts&... parts) {
  return refusal(Error::Kind::kDevice, "can't run on ", device, ": ", parts...);
}

std::string cuda_version(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

BackendChoice choose_for_gpu(Device device, Backend forced, const runtime::Build& build,
                             const Machine& machine) {
  if (!build.cuda) {
    return unusable(device,
                    "this build of Fulmen has no CUDA kernels; rebuild it with a CUDA toolkit of "
                    "version 12.8 or newer");
  }
  if (machine.driver_version < machine.needed_driver_version()) {
    const std::string found =
        machine.driver_version == 0
            ? "no NVIDIA driver was found"
            : concat("the NVIDIA driver supports CUDA ", cuda_version(machine.driver_version));
    return unusable(device, found, "; this build of Fulmen needs a driver for CUDA ",
                    cuda_version(machine.needed_driver_version()), " or newer");
  }
  if (!machine.failure.empty()) return unusable(device, machine.failure);
  if (device.index < 0 || device.index >= std::ssize(machine.gpus)) {
    return unusable(device, "there is no such GPU; this process sees ", machine.gpus.size());
  }
  const Gpu& gpu = machine.gpus[device.index];
  if (gpu.architecture < kOldestArchitecture) {
    return unusable(device, "the ", gpu.name, " is sm_", gpu.architecture, "; Fulmen needs sm_",
                    kOldestArchitecture, " or newer");
  }
  if (gpu.code == 0) {
    return unusable(device, "this build of Fulmen has no kernels for the ", gpu.name, " (sm_",
                    gpu.architecture,
                    "); rebuild it with CMAKE_CUDA_ARCHITECTURES=", gpu.architecture,
                    gpu.architecture < 75 ? " and a CUDA 12 toolkit" : "");
  }
  // The Hopper kernels are sm_90a code, which no later architecture runs.
  const bool is_hopper = gpu.architecture == 90;
  const bool runs_sm90 = is_hopper && build.sm90 && gpu.shared_bytes >= kHopperSharedBytes;
  const Backend backend = runs_sm90 && forced != Backend::kSm80 ? Backend::kSm90 : Backend::kSm80;
  if (backend == Backend::kSm90 || forced != Backend::kSm90) {
    // A driver can't read the PTX of a later toolkit, even one of its own major version.
    const bool from_ptx = backend == Backend::kSm90 ? gpu.from_ptx : gpu.sm80_from_ptx;
    if (!from_ptx || machine.driver_version >= machine.toolkit_version) return {backend, {}, {}};
    return unusable(
        device, "this build of Fulmen has only PTX for the ", gpu.name,
        ", which needs a driver for CUDA ", cuda_version(machine.toolkit_version),
        ", and the driver supports CUDA ", cuda_version(machine.driver_version),
        "; update it, or rebuild Fulmen with CMAKE_CUDA_ARCHITECTURES=", gpu.architecture);
  }
  if (!is_hopper) {
    return unusable(device, "the backend \"sm90\" needs a Hopper GPU, and the ", gpu.name,
                    " is sm_", gpu.architecture);
  }
  return unusable(device, "the backend \"sm90\" ",
                  build.sm90 ? "needs more shared memory than FULMEN_SHARED_KB leaves"
                             : "was not built; rebuild Fulmen with CMAKE_CUDA_ARCHITECTURES=90");
}

}  // namespace

BackendChoice choose_backend(const BackendRequest& request, const runtime::Build& build,
                             const Machine& machine) {
  Backend forced = request.option;
  const char* source = "backend";
  if (forced == Backend::kAuto && !request.variable.empty()) {
    source = "FULMEN_BACKEND";
    try {
      forced = backend_named(request.variable);
    } catch (const Error& error) {
      return refusal(error.kind(), source, ": ", error.what());
    }
  }

  const bool on_cpu = request.device.type == Device::Type::kCpu;
  if (forced != Backend::kAuto && (forced == Backend::kCpu) != on_cpu) {
    return refusal(Error::Kind::kValue, source, " is \"", name_of(forced),
                   "\", which can't run on ", request.device, "; expected ",
                   on_cpu ? R"("auto" or "cpu")" : R"("auto", "sm80" or "sm90")",
                   " for tensors there");
  }
  if (on_cpu) return {Backend::kCpu, {}, {}};

  return choose_for_gpu(request.device, forced, build, machine);
}

BackendChoice choose_backend(const BackendRequest& request) {
  if constexpr (runtime::kBuild.cuda) {
    if (request.device.type == Device::Type::kCuda) {
      return choose_backend(request, runtime::kBuild, kernels::cuda::machine());
    }
  }
  return choose_backend(request, runtime::kBuild, Machine{});
}

bool computes_bfloat16([[maybe_unused]] Device device) {
  if constexpr (runtime::kBuild.cuda) {
    if (device.type == Device::Type::kCuda)
      return kernels::cuda::machine().gpus.at(device.index).code >= 80;
  }
  return true;
}

Backend require_backend(const Checks& check, const BackendRequest& request) {
  const BackendChoice choice = choose_backend(request);
  if (choice.backend == Backend::kAuto) check.fail(choice.kind, choice.problem);
  return choice.backend;
}

}  // namespace fulmen::ops
