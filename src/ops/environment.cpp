#include "ops/environment.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

namespace fulmen::ops {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one.
  return value != nullptr ? value : "";
}

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

}  // namespace

std::string_view backend_variable() {
  static const std::string value = variable("FULMEN_BACKEND");
  return value;
}

bool checks_gpu_values() {
  static const std::string value = variable("FULMEN_CHECK");
  return !value.empty() && value != "0";
}

int cpu_threads(const Checks& check, const Context& context) {
  if (context.threads < 0) {
    check.bad_value("context.threads is ", context.threads,
                    "; expected a positive number, or 0 for every core");
  }
  if (context.threads > 0) return context.threads;
  static const int cores = usable_cores();
  return cores;
}

}  // namespace fulmen::ops
