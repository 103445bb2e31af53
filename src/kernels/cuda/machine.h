// The driver and the GPUs that this process sees. Free of CUDA's headers.
#pragma once

#include <string>
#include <vector>

namespace fulmen::kernels::cuda {

struct Gpu {
  std::string name;
  int architecture = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
};

/// Versions are CUDA's: 12080 is 12.8.
struct Machine {
  int driver_version = 0;  ///< 0 when there is no driver.
  int needed_driver_version = 0;
  std::string failure;  ///< Why the GPUs couldn't be listed, or empty.
  std::vector<Gpu> gpus;
};

/// Asks the driver on the first call only. Creates no context, and works with no driver.
const Machine& machine();

}  // namespace fulmen::kernels::cuda
