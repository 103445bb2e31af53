#include "kernels/cuda/machine.h"

#include <cuda_runtime_api.h>

#include "fulmen/error.h"
#include "kernels/cuda/launch.h"

namespace fulmen::kernels::cuda {
namespace {

std::vector<Gpu> list_gpus() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  std::vector<Gpu> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
    gpus.push_back({properties.name, properties.major * 10 + properties.minor,
                    properties.multiProcessorCount});
  }
  return gpus;
}

Machine inspect() {
  Machine found;
  // A runtime works with every driver of its major version.
  found.needed_driver_version = CUDART_VERSION / 1000 * 1000;
  try {
    check(cudaDriverGetVersion(&found.driver_version), "reading the driver's version");
    if (found.driver_version >= found.needed_driver_version) found.gpus = list_gpus();
  } catch (const Error& error) {
    found.failure = error.what();
  }
  return found;
}

}  // namespace

const Machine& machine() {
  static const Machine found = inspect();
  return found;
}

}  // namespace fulmen::kernels::cuda
