#include "runtime/cuda/machine.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/text.h"
#include "fulmen/error.h"
#include "fulmen_gpu_code.h"
#include "runtime/cuda/built_code.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {
namespace {

/// A limit that lets one GPU stand in for smaller ones.
int limit_from(const char* variable, int least) {
  constexpr int kMost = 999;
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  const std::string_view text = value != nullptr ? value : "";
  if (text.empty()) return kMost;
  int limit = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, limit).ptr != end || limit < least || limit > kMost) {
    throw Error(Error::Kind::kValue, concat(variable, " is \"", text, "\"; expected a number from ",
                                            least, " to ", kMost));
  }
  return limit;
}

std::vector<Gpu> list_gpus() {
  const int most_shared = limit_from("FULMEN_SHARED_KB", 64) << 10;
  const int most_multiprocessors = limit_from("FULMEN_MULTIPROCESSORS", 2);
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  std::vector<Gpu> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
    const int architecture = properties.major * 10 + properties.minor;
    const int shared = std::min(static_cast<int>(properties.sharedMemPerBlockOptin), most_shared);
    const int multiprocessors = std::min(properties.multiProcessorCount, most_multiprocessors);
    gpus.push_back(with_code({properties.name, architecture, multiprocessors, shared},
                             {{FULMEN_MACHINE_CODE}, {FULMEN_EXACT_CODE}, {FULMEN_PTX}}));
  }
  return gpus;
}

Machine inspect() {
  Machine found;
  found.toolkit_version = CUDART_VERSION;
  try {
    check(cudaDriverGetVersion(&found.driver_version), "reading the driver's version");
    if (found.driver_version >= found.needed_driver_version()) found.gpus = list_gpus();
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
