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
};

/// Which code the driver takes for a GPU: the newest machine code of its major version that is not
/// newer than it, or else the newest such PTX of any version. 0 when there is neither.
inline int code_for(int architecture, const std::vector<int>& machine_code,
                    const std::vector<int>& ptx) {
  const auto newest = [&](const std::vector<int>& built, int oldest) {
    int found = 0;
    for (const int code : built) {
      if (code >= oldest && code <= architecture && code > found) found = code;
    }
    return found;
  };
  const int native = newest(machine_code, architecture / 10 * 10);
  return native != 0 ? native : newest(ptx, 0);
}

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
