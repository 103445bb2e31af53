#include "fulmen/backend.h"

#include <iterator>
#include <utility>

#include "core/text.h"
#include "fulmen/error.h"
#include "kernels/cpu/cpu.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "runtime/build.h"
#include "runtime/cuda/machine.h"

namespace fulmen {
namespace {

DeviceInfo describe(Device device, std::string description) {
  ops::BackendChoice choice =
      ops::choose_backend({device, Backend::kAuto, ops::backend_variable()});
  return {device, std::move(description), choice.backend, std::move(choice.problem)};
}

}  // namespace

const char* name_of(Backend backend) {
  switch (backend) {
    case Backend::kAuto:
      return "auto";
    case Backend::kCpu:
      return "cpu";
    case Backend::kSm80:
      return "sm80";
    case Backend::kSm90:
      return "sm90";
  }
  return "unknown";
}

Backend backend_named(std::string_view name) {
  for (const Backend backend : {Backend::kAuto, Backend::kCpu, Backend::kSm80, Backend::kSm90}) {
    if (name == name_of(backend)) return backend;
  }
  throw Error(Error::Kind::kValue,
              concat("backend is \"", name, R"("; expected "auto", "cpu", "sm80" or "sm90")"));
}

std::vector<Backend> built_backends() {
  std::vector<Backend> backends{Backend::kCpu};
  if constexpr (runtime::kBuild.cuda) backends.push_back(Backend::kSm80);
  if constexpr (runtime::kBuild.sm90) backends.push_back(Backend::kSm90);
  return backends;
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found{describe(Device::cpu(), kernels::cpu::instruction_set())};
  if constexpr (runtime::kBuild.cuda) {
    const kernels::cuda::Machine& machine = kernels::cuda::machine();
    for (int index = 0; index < std::ssize(machine.gpus); ++index) {
      const kernels::cuda::Gpu& gpu = machine.gpus[index];
      std::string description = concat(gpu.name, ", sm_", gpu.architecture);
      if (gpu.code != 0 && gpu.code != gpu.architecture)
        description += concat(" with code for sm_", gpu.code);
      found.push_back(describe(Device::cuda(index), std::move(description)));
    }
    // A driver that is too old lists no GPUs, and its owner needs to hear why.
    if (machine.driver_version > 0 && machine.driver_version < machine.needed_driver_version()) {
      found.push_back(describe(Device::cuda(), "unknown GPU"));
    }
  }
  return found;
}

const char* version() { return FULMEN_VERSION; }

}  // namespace fulmen
