#include "ops/environment.h"

#include <cstdlib>
#include <string>

#include "runtime/host.h"

namespace fulmen::ops {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one.
  return value != nullptr ? value : "";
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
  static const int cores = runtime::usable_cores();
  return cores;
}

}  // namespace fulmen::ops
