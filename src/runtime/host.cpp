#include "runtime/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string_view>
#include <thread>
#include <vector>

namespace fulmen::runtime {
namespace {

/// The number that follows the word `label` in a file, or with no label the one that starts it.
/// A group without a limit has "max" in its place, or in the first version -1 or a huge number.
std::optional<std::int64_t> number_in(const std::string& path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::int64_t number = 0;
  if (file >> number && number >= 0) return number;
  return std::nullopt;
}

/// The folders of the process's group and of all above it, for a controller of the first version
/// or, with none, in the unified tree. A container may mount its own group as the tree's root and
/// still list the whole path, so some folders may not exist.
std::vector<std::string> group_folders(const std::string& root, const std::string& controller) {
  std::string path;
  std::ifstream groups(root + "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // "4:cpu,cpuacct:/a/b", or "0::/a/b".
    const std::size_t first = line.find(':') + 1;
    const std::size_t second = line.find(':', first);
    const std::string controllers = ',' + line.substr(first, second - first) + ',';
    if (controllers.find(',' + controller + ',') != std::string::npos)
      path = line.substr(second + 1);
  }
  const std::string tree = root + "sys/fs/cgroup/" + controller;
  std::vector<std::string> folders{tree + '/'};
  for (; path.starts_with('/') && path.size() > 1; path.resize(path.rfind('/'))) {
    folders.push_back(tree + path + '/');
  }
  return folders;
}

}  // namespace

std::int64_t available_memory(const std::string& root) {
  const std::optional<std::int64_t> kibibytes = number_in(root + "proc/meminfo", "MemAvailable:");
  return kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

std::int64_t free_host_memory(const std::string& root) {
  std::int64_t bytes = available_memory(root);
  // A group's own pages and its shared memory are what the system can't take back from it.
  const auto keep_within = [&](const std::string& folder, const char* limit_file,
                               const char* own_label, const char* shared_label) {
    if (const std::optional<std::int64_t> limit = number_in(folder + limit_file)) {
      const std::string stat = folder + "memory.stat";
      bytes = std::min(bytes, *limit - number_in(stat, own_label).value_or(0) -
                                  number_in(stat, shared_label).value_or(0));
    }
  };
  for (const std::string& folder : group_folders(root, "")) {
    keep_within(folder, "memory.max", "anon", "shmem");
    keep_within(folder, "memory.high", "anon", "shmem");  // Beyond it, the group is throttled.
  }
  for (const std::string& folder : group_folders(root, "memory")) {
    keep_within(folder, "memory.limit_in_bytes", "total_rss", "total_shmem");
  }
  return std::max<std::int64_t>(bytes, 0);
}

std::optional<int> cpu_quota(const std::string& root) {
  std::optional<int> cores;
  const auto keep_within = [&](std::int64_t quota, std::int64_t period) {
    if (quota <= 0 || period <= 0) return;
    const int allowed = static_cast<int>((quota + period - 1) / period);
    cores = std::min(cores.value_or(allowed), allowed);
  };
  for (const std::string& folder : group_folders(root, "")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    std::ifstream(folder + "cpu.max") >> quota >> period;
    keep_within(quota, period);
  }
  for (const std::string& folder : group_folders(root, "cpu")) {
    keep_within(number_in(folder + "cpu.cfs_quota_us").value_or(0),
                number_in(folder + "cpu.cfs_period_us").value_or(0));
  }
  return cores;
}

int usable_cores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(std::min(cores, cpu_quota().value_or(cores)), 1);
}

}  // namespace fulmen::runtime
