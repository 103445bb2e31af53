// The driver and the GPUs that this process sees. Free of CUDA's headers.
#pragma once

#include <string>
#include <vector>

namespace fulmen::kernels::cuda {

struct Gpu {
  std::string name;
  int architecture = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that a block may have: the GPU's limit, or FULMEN_SHARED_KB.
  int code = 0;          ///< The architecture of this build's code that runs on it; 0 for none.
  /// Whether the driver has to compile PTX for it: for any kernel, and for the sm80 backend's.
  bool from_ptx = false;
  bool sm80_from_ptx = false;
};

/// Versions are CUDA's: 12080 is 12.8.
struct Machine {
  int driver_version = 0;   ///< 0 when there is no driver.
  int toolkit_version = 0;  ///< That this was built with.
  std::string failure;      ///< Why the GPUs couldn't be listed, or empty.
  std::vector<Gpu> gpus;

  /// Machine code runs under every driver of its toolkit's major version.
  [[nodiscard]] int needed_driver_version() const { return toolkit_version / 1000 * 1000; }
};

/// Asks the driver on the first call only. Creates no context, and works with no driver.
const Machine& machine();

}  // namespace fulmen::kernels::cuda
