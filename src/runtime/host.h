// The memory and the cores that this process really has. A container or a batch system sets limits
// in control groups, on the process's own or on any above it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace fulmen::runtime {

// `root` is the folder that holds proc/ and sys/.

/// What the system could still hand out. Cached files count as free, since it can drop them.
std::int64_t available_memory(const std::string& root = "/");

/// As much of that as every control group's limit leaves.
std::int64_t free_host_memory(const std::string& root = "/");

/// The tightest quota of CPU time, in cores and rounded up.
std::optional<int> cpu_quota(const std::string& root = "/");

/// The cores that the process may run on, as far as its quota keeps them busy. At least 1.
int usable_cores();

}  // namespace fulmen::runtime
